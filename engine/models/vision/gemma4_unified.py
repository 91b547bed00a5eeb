"""The Gemma 4 that has no transformer for pictures. A linear turns each patch into a token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from engine.graph.program import Program, Table
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config import Network
from engine.models.decoder import Decoder
from engine.models.encoders.blocks import LayerNorm
from engine.models.vision.blocks import CHANNELS, coordinates, patches_of, text_file, vision_file
from engine.models.vision.gemma4 import record_projection
from engine.models.vision.tower import PROJECTOR, Pieces, Run

_NORM = LayerNorm(1e-5)


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedTower:
    patch_size: int
    hidden_size: int
    max_side: int  # in patches
    eps: float  # of the last norm
    output_size: int

    tables: ClassVar[tuple[()]] = ()

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        file = vision_file(raw)
        return cls(
            patch_size=file.size("patch_size", 16) * file.size("pooling_kernel_size", 3),
            hidden_size=file.size("mm_embed_dim", 3840),
            max_side=file.size("mm_posemb_size", 1120),
            eps=file.number("rms_norm_eps", 1e-6),
            output_size=text_file(raw).size("hidden_size", 2304),
        )

    @property
    def networks(self) -> Mapping[str, Network]:
        return {PROJECTOR: self}

    def record(self) -> Program:
        ops = Ops.without_attention()
        scope = Scope(ops, "vision_embedder", {})
        x = _NORM.record(scope.child("patch_ln1"), ops.input(CHANNELS * self.patch_size**2))
        x = scope.linear({"patch_dense": self.hidden_size}, x, bias=True)
        x = _NORM.record(scope.child("patch_ln2"), x)
        table = Table(f"{scope.name}.pos_embedding", (self.max_side, 2, x.width))
        for _ in "xy":
            x = ops.add_rows(x, table, ops.input(1))
        x = _NORM.record(scope.child("pos_norm"), x)
        return ops.finish(record_projection(ops, x, self.eps, self.output_size))

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        grid = patches_of(pixels, self.patch_size)
        patches = grid.movedim(2, -1).flatten(2).flatten(0, 1)
        y, x = coordinates(*grid.shape[:2]).flatten(0, 1).chunk(2, 1)
        return (yield from run(PROJECTOR, [patches, 2 * x, 2 * y + 1]))

    def adapt(self, decoder: Decoder) -> Decoder:
        return replace(decoder, takes_features=True)
