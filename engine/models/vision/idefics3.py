"""The tower of Idefics3 and SmolVLM: SigLIP, and a linear of each square of its patches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from engine.graph.program import Program
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config import Network
from engine.models.config_file import ConfigFile
from engine.models.decoder import Decoder
from engine.models.vision.siglip import Siglip
from engine.models.vision.tower import PROJECTOR, VISION, Pieces, Run


@dataclass(frozen=True)
class Connector:
    inputs: int
    outputs: int

    def record(self) -> Program:
        ops = Ops.without_attention()
        scope = Scope(ops, "model.connector.modality_projection", {})
        return ops.finish(scope.linear({"proj": self.outputs}, ops.input(self.inputs), bias=False))


@dataclass(frozen=True)
class Idefics3Tower:
    siglip: Siglip
    connector: Connector
    merged: int  # the side, in patches, of the square that becomes one token

    tables: ClassVar[tuple[()]] = ()

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        outer = ConfigFile(raw)
        file = ConfigFile(outer.section("vision_config"), "config.json's vision_config")
        file.defaults(hidden_size=1152, intermediate_size=3072, num_hidden_layers=12)
        file.defaults(num_attention_heads=16, image_size=224, patch_size=32)
        siglip = Siglip.read(file, "model.vision_model")
        merged = outer.size("scale_factor", 2)
        if siglip.side % merged:
            outer.lacks("scale_factor", f"a divisor of the {siglip.side} patches of a tile's side")
        hidden_size = ConfigFile(outer.section("text_config")).size("hidden_size")
        return cls(siglip, Connector(siglip.hidden_size * merged**2, hidden_size), merged)

    @property
    def networks(self) -> Mapping[str, Network]:
        return {VISION: self.siglip, PROJECTOR: self.connector}

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        features = []
        for tile in pixels:
            patches = yield from run(VISION, self.siglip.inputs(tile))
            features.append((yield from run(PROJECTOR, [self._merge(patches)])))
        return torch.cat(features)

    def adapt(self, decoder: Decoder) -> Decoder:
        return replace(decoder, takes_features=True)

    def _merge(self, patches: Tensor) -> Tensor:
        """Lays the patches of each square end to end, which is known as pixel shuffle."""
        side = self.siglip.side // self.merged
        squares = patches.view(side, self.merged, side, self.merged, -1).transpose(1, 2)
        return squares.reshape(side**2, -1)
