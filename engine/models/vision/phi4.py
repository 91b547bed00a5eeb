"""Phi-4-multimodal's tower: SigLIP up to its last layer but one, on tiles of a padded picture.

Each square of four patches is averaged. The features are the tiles' squares, line by line across
the picture, then a separator, and then the lines of an overview. Each line ends in a learned row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import Table, Value
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config import Network
from engine.models.config_file import ConfigFile
from engine.models.decoder import Decoder
from engine.models.vision.blocks import CHANNELS, RowWise, patches_of, squares_of
from engine.models.vision.siglip import Siglip
from engine.models.vision.tower import PROJECTOR, VISION, Pieces, Run

_MODULE = "model.embed_tokens_extend.image_embed"
_POOLED = 2  # the side, in patches, of the square that becomes one token
# What a config.json of the type phi4mm must say, if anything, in embd_layer.image_embd_layer.
_FIRST_PUBLISHED = {
    "hd_transform_order": "sub_glb",
    "image_token_compression_cls": "avg_pool_2d",
    "projection_cls": "mlp",
    "use_hd_transform": True,
    "with_learnable_separator": True,
}


@dataclass(frozen=True)
class Phi4Tower:
    siglip: Siglip
    output_size: int

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        outer = ConfigFile(raw)
        embedding = ConfigFile(ConfigFile(outer.section("embd_layer")).section("image_embd_layer"))
        for key, value in _FIRST_PUBLISHED.items():
            embedding.expect(key, value)
        file = ConfigFile(outer.section("vision_config"), "config.json's vision_config")
        file.defaults(hidden_size=1152, intermediate_size=4304, num_hidden_layers=27)
        file.defaults(num_attention_heads=16, image_size=448, patch_size=14)
        file.expect("feature_layer", -2)
        siglip = Siglip.read(file, f"{_MODULE}.img_processor")
        if siglip.side % _POOLED:
            file.lacks("image_size", "an even number of patches")
        siglip = replace(siglip, layers=siglip.layers - 1, has_last_norm=False, has_padding=True)
        return cls(siglip, outer.size("hidden_size"))

    @property
    def tables(self) -> Sequence[Table]:
        """The row that ends a line, and the separator."""
        width = self.siglip.hidden_size
        return (
            Table(f"{_MODULE}.sub_img_feature_extensor", (1, 1, 1, width)),
            Table(f"{_MODULE}.global_img_feature_extensor", (1, 1, width)),
        )

    @property
    def networks(self) -> Mapping[str, Network]:
        return {VISION: self.siglip, PROJECTOR: RowWise(self.siglip.hidden_size, self._project)}

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        """`pixels` has a fourth channel, which is 0 in the padding."""
        edge = self.siglip.side * self.siglip.patch_size
        lines = []
        for tiles in patches_of(pixels, edge):
            grids = []
            for tile in tiles:
                if tile[CHANNELS, 0, 0]:
                    grids.append((yield from self._encode_tile(run, tile)))
            if grids:
                lines.append(torch.cat(grids, 1))
        small = functional.interpolate(pixels[None, :CHANNELS], (edge, edge), mode="bicubic")[0]
        overview = yield from self._encode_tile(run, torch.cat([small, torch.ones(1, edge, edge)]))

        line_end, separator = (run.tables[table].view(1, -1) for table in self.tables)
        rows = [_ended(torch.cat(lines), line_end), separator, _ended(overview, line_end)]
        return (yield from run(PROJECTOR, [torch.cat(rows)]))

    def adapt(self, decoder: Decoder) -> Decoder:
        return replace(decoder, takes_features=True)

    def _encode_tile(self, run: Run, tile: Tensor) -> Pieces:
        """Returns the grid of the squares that do not begin in the padding.

        Patches of padding attend to the others, since a square at the edge may have some.
        """
        side = self.siglip.side
        is_picture = patches_of(tile[CHANNELS:], self.siglip.patch_size).flatten(2).amax(2) > 0
        rows = int(is_picture[:, 0].sum())
        columns = int(is_picture[0].sum())
        positions = (self._stretched(rows)[:, None] * side + self._stretched(columns)) * is_picture
        patches, _ = self.siglip.inputs(tile[:CHANNELS])

        order = (~is_picture).flatten().argsort(stable=True)  # the padding last
        key_counts = torch.full((len(order), 1), rows * columns)
        x = yield from run(VISION, [patches[order], positions.view(-1, 1)[order], key_counts])
        means = squares_of(x[order.argsort()].view(side, side, -1), _POOLED).mean(1)
        grid = means.view(side // _POOLED, side // _POOLED, -1)
        return grid[: -(-rows // _POOLED), : -(-columns // _POOLED)]

    def _stretched(self, count: int) -> Tensor:
        """Spreads a side's first `count` patches over all of its learned positions."""
        side = self.siglip.side
        return (torch.arange(side) * (1 / torch.tensor(count)) * side).long()

    def _project(self, ops: Ops, x: Value) -> Value:
        scope = Scope(ops, _MODULE, {})
        x = ops.gelu(scope.linear({"img_projection_up": self.output_size}, x, bias=True))
        return scope.linear({"img_projection_down": self.output_size}, x, bias=True)


def _ended(grid: Tensor, line_end: Tensor) -> Tensor:
    """Returns a grid's lines end to end, with `line_end` after each."""
    return torch.cat([grid, line_end.expand(len(grid), 1, -1)], 1).flatten(0, 1)
