"""Llama 4's tower. A tile's patches are followed by a class token, which is dropped at the end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import Program, Table, Value
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config import Network
from engine.models.config_file import ConfigFile
from engine.models.decoder import Decoder
from engine.models.encoders.blocks import (
    EncoderLayer,
    GeluMlp,
    LayerNorm,
    SelfAttention,
    read_heads,
)
from engine.models.vision.blocks import (
    CHANNELS,
    RowWise,
    axial_angles,
    coordinates,
    patches_of,
    read_axial_rope,
    squares_of,
    text_file,
    vision_file,
)
from engine.models.vision.tower import PROJECTOR, VISION, Pieces, Run

_MODULE = "vision_model"


@dataclass(frozen=True, kw_only=True)
class Llama4Vision:
    """Takes a tile's patches, what is added to their embeddings, and their angles."""

    hidden_size: int
    patch_size: int
    layer: EncoderLayer
    layers: int

    def record(self) -> Program:
        attention = self.layer.attention
        assert attention.rope
        ops = attention.recorder()
        patches = ops.input(CHANNELS * self.patch_size**2)
        added = ops.input(self.hidden_size)
        model = Scope(ops, _MODULE, {attention.rope: ops.input(attention.head_dim)})
        x = model.linear({"patch_embedding.linear": added.width}, patches, False, residual=added)
        x = self.layer.norm.record(model.child("layernorm_pre"), x)
        for index in range(self.layers):
            x = self.layer.record(model.child("model").of_layer(index), x)
        return ops.finish(self.layer.norm.record(model.child("layernorm_post"), x))


@dataclass(frozen=True, kw_only=True)
class Llama4Tower:
    vision: Llama4Vision
    side: int  # of a tile, in patches
    merged: int  # the side, in patches, of the square that becomes one token
    adapter_sizes: tuple[int, int]  # of the two linears before the last
    output_size: int

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        file = vision_file(raw)
        file.defaults(hidden_size=768, num_attention_heads=16)
        file.expect("num_channels", CHANNELS)
        file.expect("multi_modal_projector_bias", False)
        vision = Llama4Vision(
            hidden_size=file.size("hidden_size"),
            patch_size=file.size("patch_size", 14),
            layer=_read_layer(file),
            layers=file.size("num_hidden_layers", 34),
        )
        side = file.size("image_size", 448) // vision.patch_size
        merged = round(1 / file.number("pixel_shuffle_ratio", 0.5))
        if not merged or side % merged:
            file.lacks("pixel_shuffle_ratio", f"the inverse of a divisor of {side}")
        return cls(
            vision=vision,
            side=side,
            merged=merged,
            adapter_sizes=(
                file.size("projector_input_dim", 4096),
                file.size("projector_output_dim", 4096),
            ),
            output_size=text_file(raw).size("hidden_size", 5120),
        )

    @property
    def tables(self) -> Sequence[Table]:
        width = self.vision.hidden_size
        return (
            Table(f"{_MODULE}.positional_embedding_vlm", (self.side**2 + 1, width)),
            Table(f"{_MODULE}.class_embedding", (width,)),
        )

    @property
    def networks(self) -> Mapping[str, Network]:
        width = self.merged**2 * self.vision.hidden_size
        return {VISION: self.vision, PROJECTOR: RowWise(width, self._project)}

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        positions, class_embedding = (run.tables[table] for table in self.tables)
        added = torch.cat([positions[:-1], positions[-1:] + class_embedding])
        angles = self._angles()
        squares = []
        for tile in pixels:
            patches = patches_of(tile, self.vision.patch_size).reshape(self.side**2, -1)
            x = yield from run(VISION, [_with_class_row(patches), added, angles])
            grid = x[:-1].reshape(self.side, self.side, -1)
            squares.append(squares_of(grid, self.merged).flatten(1))
        return (yield from run(PROJECTOR, [torch.cat(squares)]))

    def adapt(self, decoder: Decoder) -> Decoder:
        return replace(decoder, takes_features=True)

    def _angles(self) -> Tensor:
        """Patches count their x and y from 1, and the class token is not turned."""
        assert self.vision.layer.attention.rope
        xy = coordinates(self.side, self.side).flatten(0, 1).flip(1) + 1
        return axial_angles(self.vision.layer.attention.rope, _with_class_row(xy))

    def _project(self, ops: Ops, x: Value) -> Value:
        adapter = Scope(ops, f"{_MODULE}.vision_adapter.mlp", {})
        for module, size in zip(("fc1", "fc2"), self.adapter_sizes, strict=True):
            x = ops.gelu(adapter.linear({module: size}, x, bias=False))
        projector = Scope(ops, "multi_modal_projector", {})
        return projector.linear({"linear_1": self.output_size}, x, bias=False)


def _read_layer(file: ConfigFile) -> EncoderLayer:
    file.expect("hidden_act", "gelu")
    heads, head_dim = read_heads(file)
    return EncoderLayer(
        attention=SelfAttention(
            heads=heads,
            head_dim=head_dim,
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.o_proj",
            rope=replace(read_axial_rope(file, head_dim), interleaved=True),
        ),
        mlp=GeluMlp(size=file.size("intermediate_size", 5632), up="mlp.fc1", down="mlp.fc2"),
        norm=LayerNorm(file.number("norm_eps", 1e-5)),
        attention_norm="input_layernorm",
        mlp_norm="post_attention_layernorm",
        norm_first=True,
    )


def _with_class_row(rows: Tensor) -> Tensor:
    """Appends a row of zeros."""
    return functional.pad(rows, (0, 0, 0, 1))
