"""Gemma 3's tower: SigLIP, the mean of each square of its patches, and a linear."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from engine.graph.program import Matrix, Value
from engine.graph.recorder import Ops
from engine.models.blocks import RmsNorm, Scope
from engine.models.config import Network
from engine.models.config_file import ConfigFile
from engine.models.decoder import Decoder
from engine.models.vision.blocks import RowWise, squares_of, text_file, vision_file
from engine.models.vision.siglip import Siglip
from engine.models.vision.tower import PROJECTOR, VISION, Pieces, Run


@dataclass(frozen=True)
class Gemma3Tower:
    siglip: Siglip
    pooled: int  # the side, in patches, of the square that becomes one token
    output_size: int

    tables: ClassVar[tuple[()]] = ()

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        file = vision_file(raw)
        file.defaults(hidden_size=768, intermediate_size=3072, num_hidden_layers=12)
        file.defaults(num_attention_heads=12, image_size=224, patch_size=16)
        siglip = Siglip.read(file, "vision_tower")
        outer = ConfigFile(raw)
        tokens = outer.size("mm_tokens_per_image", 256)
        pooled = siglip.side // math.isqrt(tokens)
        if tokens * pooled**2 != siglip.side**2:
            outer.lacks("mm_tokens_per_image", f"the square of a divisor of {siglip.side}")
        return cls(siglip, pooled, text_file(raw).size("hidden_size", 2304))

    @property
    def networks(self) -> Mapping[str, Network]:
        return {VISION: self.siglip, PROJECTOR: RowWise(self.siglip.hidden_size, self._project)}

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        side = self.siglip.side
        pooled = []
        for tile in pixels:
            patches = yield from run(VISION, self.siglip.inputs(tile))
            pooled.append(squares_of(patches.reshape(side, side, -1), self.pooled).mean(1))
        return (yield from run(PROJECTOR, [torch.cat(pooled)]))

    def adapt(self, decoder: Decoder) -> Decoder:
        return replace(decoder, takes_features=True)

    def _project(self, ops: Ops, x: Value) -> Value:
        scope = Scope(ops, "multi_modal_projector", {})
        x = RmsNorm(self.siglip.layer.norm.eps, offset=1).record(scope.child("mm_soft_emb_norm"), x)
        parts = ((f"{scope.name}.mm_input_projection_weight", self.output_size),)
        return ops.linear(x, Matrix(parts, x.width))
