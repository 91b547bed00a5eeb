"""Qwen3-VL's tower, which its mixture has too.

Besides its last layer, a few earlier ones each feed a merger of their own. Those features are added
after the decoder's first layers, which is known as DeepStack.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import Table, Value
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config import Network
from engine.models.decoder import Decoder
from engine.models.encoders.blocks import GeluMlp, LayerNorm
from engine.models.vision.blocks import RowWise, squares_of, text_file, vision_file
from engine.models.vision.qwen.blocks import (
    EPS,
    MODULE,
    PATCHES,
    Blocks,
    Patching,
    read_layer,
    read_layer_indices,
)
from engine.models.vision.qwen.mrope import Mrope
from engine.models.vision.tower import PROJECTOR, Pieces, Run


@dataclass(frozen=True, kw_only=True)
class Qwen3VlTower:
    patching: Patching
    positions: Table  # of a square grid, which is stretched over each picture's
    runs: tuple[Blocks, ...]
    deepstack: Mapping[int, str]  # the mergers' modules, by the layer that each one follows
    output_size: int
    mrope: Mrope

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        file = vision_file(raw)
        file.defaults(depth=27)
        taps = read_layer_indices(file, "deepstack_visual_indexes", [8, 16, 24])
        return cls.of(raw, taps, Mrope.read(raw, [24, 20, 20], interleaved=True))

    @classmethod
    def of(cls, raw: dict[str, Any], taps: Sequence[int], mrope: Mrope) -> Self:
        """`taps` are the layers that DeepStack takes features from."""
        file = vision_file(raw)
        file.defaults(depth=27, hidden_size=1152, num_heads=16, patch_size=16)
        file.expect("hidden_act", "gelu_pytorch_tanh")
        patching = Patching.read(file, bias=True)
        size = file.size("intermediate_size", 4304)
        mlp = GeluMlp(size=size, up="mlp.linear_fc1", down="mlp.linear_fc2", approximate=True)
        layer = read_layer(file, mlp, LayerNorm(EPS))
        bounds = sorted({0, *(tap + 1 for tap in taps), file.size("depth")})
        count = file.size("num_position_embeddings", 2304)
        return cls(
            patching=patching,
            positions=Table(f"{MODULE}.pos_embed.weight", (count, patching.hidden_size)),
            runs=tuple(Blocks(layer, range(*ends)) for ends in itertools.pairwise(bounds)),
            deepstack={tap: f"deepstack_merger_list.{i}" for i, tap in enumerate(taps)},
            output_size=text_file(raw).size("hidden_size"),
            mrope=mrope,
        )

    @property
    def tables(self) -> Sequence[Table]:
        return (self.positions,)

    @property
    def networks(self) -> Mapping[str, Network]:
        width = self.patching.square_width
        last_merger = partial(self._merge, "merger", self.patching.hidden_size)
        return {
            PATCHES: self.patching.network,
            **{blocks.name: blocks for blocks in self.runs},
            **{m: RowWise(width, partial(self._merge, m, width)) for m in self.deepstack.values()},
            PROJECTOR: RowWise(width, last_merger),
        }

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        angles = self.runs[0].angles(self.patching.positions(pixels))
        x = yield from run(PATCHES, [self.patching.patches(pixels).flatten(0, 1)])
        x = x + self._stretch(run.tables[self.positions], pixels)
        stacked = []
        for blocks in self.runs:
            x = yield from run(blocks.name, [x, angles])
            squares = x.reshape(-1, self.patching.square_width)
            if merger := self.deepstack.get(blocks.indices[-1]):
                stacked.append((yield from run(merger, [squares])))
        features = yield from run(PROJECTOR, [squares])
        return torch.cat([features, *stacked], 1)

    def adapt(self, decoder: Decoder) -> Decoder:
        return self.mrope.adapt(decoder, len(self.deepstack))

    def _stretch(self, table: Tensor, pixels: Tensor) -> Tensor:
        """Interpolates the learned positions, for each of a picture's patches."""
        side = math.isqrt(len(table))
        learned = table[: side**2].view(1, side, side, -1).permute(0, 3, 1, 2)
        shape = self.patching.grid_shape(pixels)
        grid = functional.interpolate(learned, shape, mode="bilinear", align_corners=True)
        return squares_of(grid[0].permute(1, 2, 0), self.patching.merged).flatten(0, 1)

    def _merge(self, module: str, norm_size: int, ops: Ops, squares: Value) -> Value:
        scope = Scope(ops, f"{MODULE}.{module}", {})
        x = LayerNorm(EPS).record(scope.child("norm"), squares, norm_size)
        x = ops.gelu(scope.linear({"linear_fc1": x.width}, x, bias=True))
        return scope.linear({"linear_fc2": self.output_size}, x, bias=True)
