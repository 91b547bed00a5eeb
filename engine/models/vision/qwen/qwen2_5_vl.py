"""Qwen2.5-VL's tower. Most layers attend within windows, and a few over the whole picture.

The rows are ordered window by window. Each run of layers of one kind is a program, whose sequences
are either the windows or the picture.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from engine.graph.program import Value
from engine.graph.recorder import Ops
from engine.models.blocks import GatedMlp, RmsNorm, Scope
from engine.models.config import Network
from engine.models.decoder import Decoder
from engine.models.vision.blocks import RowWise, text_file, vision_file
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
class Qwen25VlTower:
    patching: Patching
    runs: tuple[Blocks, ...]
    window: int  # its side, in patches
    output_size: int
    mrope: Mrope

    tables: ClassVar[tuple[()]] = ()

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        file = vision_file(raw)
        file.defaults(depth=32, hidden_size=3584, num_heads=16, patch_size=14)
        file.expect("hidden_act", "silu")
        patching = Patching.read(file, bias=False)
        mlp = GatedMlp(file.size("intermediate_size", 3420), bias=True)
        layer = read_layer(file, mlp, RmsNorm(EPS))
        global_layers = read_layer_indices(file, "fullatt_block_indexes", [7, 15, 23, 31])
        square = patching.size * patching.merged
        window = file.size("window_size", 112, least=square) // square * patching.merged
        # This hides nothing of a window's sequence, but tells the speed model how short that is.
        local = replace(layer, attention=replace(layer.attention, window=window**2))
        runs = []
        depth = range(file.size("depth"))
        for is_global, group in itertools.groupby(depth, lambda index: index in global_layers):
            indices = list(group)
            runs.append(Blocks(layer if is_global else local, range(indices[0], indices[-1] + 1)))
        return cls(
            patching=patching,
            runs=tuple(runs),
            window=window,
            output_size=text_file(raw).size("hidden_size"),
            mrope=Mrope.read(raw, [16, 24, 24], interleaved=False),
        )

    @property
    def networks(self) -> Mapping[str, Network]:
        return {
            PATCHES: self.patching.network,
            **{blocks.name: blocks for blocks in self.runs},
            PROJECTOR: RowWise(self.patching.square_width, self._merge),
        }

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        positions = self.patching.positions(pixels)
        order, window_lengths = self._windows(positions)
        angles = self.runs[0].angles(positions[order])
        x = yield from run(PATCHES, [self.patching.patches(pixels)[order].flatten(0, 1)])
        for blocks in self.runs:
            lengths = window_lengths if blocks.layer.attention.window else ()
            x = yield from run(blocks.name, [x, angles], lengths)
        features = yield from run(PROJECTOR, [x.reshape(len(order), -1)])
        return features[order.argsort()]

    def adapt(self, decoder: Decoder) -> Decoder:
        return self.mrope.adapt(decoder)

    def _windows(self, positions: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the squares' order, window by window, and each window's number of patches."""
        squares, patches, _ = positions.shape
        row, column = (positions[:, 0] // self.window).T
        windows = row * squares + column
        counts = torch.unique(windows, return_counts=True)[1]
        return windows.argsort(stable=True), (counts * patches).tolist()

    def _merge(self, ops: Ops, squares: Value) -> Value:
        scope = Scope(ops, f"{MODULE}.merger", {})
        x = RmsNorm(EPS).record(scope.child("ln_q"), squares, self.patching.hidden_size)
        x = ops.gelu(scope.linear({"mlp.0": x.width}, x, bias=True))
        return scope.linear({"mlp.2": self.output_size}, x, bias=True)
