"""Gemma 4's tower. It sees a picture whole, and its layers are much like the language model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from engine.graph.program import Program, Table, Value
from engine.graph.recorder import Ops
from engine.models.blocks import RmsNorm, Scope
from engine.models.common import read_norm
from engine.models.config import Network
from engine.models.decoder import Decoder
from engine.models.encoders.blocks import SelfAttention
from engine.models.families.gemma.gemma3 import GELU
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

_MODULE = "vision_tower"


@dataclass(frozen=True, kw_only=True)
class Gemma4VisionLayer:
    attention: SelfAttention
    mlp_size: int
    norm: RmsNorm
    clips: bool  # whether each linear has learned bounds for its input and its output

    def record(self, scope: Scope, x: Value) -> Value:
        def norm(name: str, h: Value) -> Value:
            return self.norm.record(scope.child(name), h)

        h = self._attend(scope.child("self_attn"), norm("input_layernorm", x))
        x = scope.ops.scale_add(norm("post_attention_layernorm", h), 1, x)
        h = self._mlp(scope.child("mlp"), norm("pre_feedforward_layernorm", x))
        return scope.ops.scale_add(norm("post_feedforward_layernorm", h), 1, x)

    def _attend(self, scope: Scope, x: Value) -> Value:
        attention = self.attention
        sizes = dict.fromkeys(attention.qkv, attention.heads * attention.head_dim)
        queries, keys, values = self._linears(scope, sizes, x)
        queries = self._for_rope(scope.child("q_norm"), queries)
        keys = self._for_rope(scope.child("k_norm"), keys)
        values = replace(self.norm, has_weight=False).record(scope, values, attention.head_dim)
        mixed = attention.attend(scope, queries, keys, values)
        return self._linears(scope, {attention.output: x.width}, mixed)[0]

    def _for_rope(self, norm_scope: Scope, heads: Value) -> Value:
        """Normalises each head, and swaps its two middle quarters.

        Each axis turns the pairs within its own half of a head, but the op pairs the two halves.
        Queries and keys are reordered alike, so their products stay the same.
        """
        dim = self.attention.head_dim
        heads = self.norm.record(norm_scope, heads, dim)
        order = [4 * head + i for head in range(self.attention.heads) for i in (0, 2, 1, 3)]
        return norm_scope.ops.gather_columns(heads, dim // 4, order)

    def _mlp(self, scope: Scope, x: Value) -> Value:
        gate, up = self._linears(scope, dict.fromkeys(("gate_proj", "up_proj"), self.mlp_size), x)
        return self._linears(scope, {"down_proj": x.width}, scope.ops.gelu_mul(gate, up))[0]

    def _linears(self, scope: Scope, sizes: dict[str, int], x: Value) -> list[Value]:
        """Records some projections of x. They are one linear, unless each clips x its own way."""
        if self.clips:
            return [_clipped_linear(scope.child(name), size, x) for name, size in sizes.items()]
        modules = {f"{name}.linear": size for name, size in sizes.items()}
        return scope.linear(modules, x, bias=False).split(*sizes.values())


@dataclass(frozen=True, kw_only=True)
class Gemma4Vision:
    """Takes patches, their angles and their two rows of learned positions."""

    hidden_size: int
    patch_size: int
    max_side: int  # in patches
    layer: Gemma4VisionLayer
    layers: int

    def record(self) -> Program:
        attention = self.layer.attention
        assert attention.rope
        ops = attention.recorder()
        patches = ops.input(CHANNELS * self.patch_size**2)
        model = Scope(ops, _MODULE, {attention.rope: ops.input(attention.head_dim)})
        embedder = model.child("patch_embedder")
        x = embedder.linear({"input_proj": self.hidden_size}, patches, bias=False)
        table = Table(f"{embedder.name}.position_embedding_table", (2, self.max_side, x.width))
        for _ in "xy":
            x = ops.add_rows(x, table, ops.input(1))
        for index in range(self.layers):
            x = self.layer.record(model.child("encoder").of_layer(index), x)
        return ops.finish(x)

    def inputs(self, grid: Tensor) -> list[Tensor]:
        """Returns the program's inputs for a grid of [channel, y, x]."""
        assert self.layer.attention.rope
        patches = 2 * (grid.movedim(2, -1).flatten(2).flatten(0, 1) - 0.5)
        xy = coordinates(*grid.shape[:2]).flatten(0, 1).flip(1)
        angles = axial_angles(self.layer.attention.rope, xy)
        return [patches, angles, xy[:, :1], self.max_side + xy[:, 1:]]


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower:
    vision: Gemma4Vision
    pooled: int  # the side, in patches, of the square that becomes one token
    tables: Sequence[Table]  # a bias and a scale that standardise its mean, if the model has them
    output_size: int
    pad_id: int

    @classmethod
    def read(cls, raw: dict[str, Any]) -> Self:
        file = vision_file(raw)
        file.expect("hidden_activation", GELU)
        heads = file.size("num_attention_heads", 12)
        file.expect("num_key_value_heads", heads)
        head_dim = file.size("head_dim", 64)
        attention = SelfAttention(
            heads=heads,
            head_dim=head_dim,
            qkv=("q_proj", "k_proj", "v_proj"),
            output="o_proj",
            rope=read_axial_rope(file, head_dim, default_theta=100),
            scale=1.0,
        )
        layer = Gemma4VisionLayer(
            attention=attention,
            mlp_size=file.size("intermediate_size", 3072),
            norm=read_norm(file),
            clips=file.flag("use_clipped_linears"),
        )
        vision = Gemma4Vision(
            hidden_size=file.size("hidden_size", 768),
            patch_size=file.size("patch_size", 16),
            max_side=file.size("position_embedding_size", 10_240),
            layer=layer,
            layers=file.size("num_hidden_layers", 16),
        )
        names = ("std_bias", "std_scale") if file.flag("standardize") else ()
        text = text_file(raw)
        return cls(
            vision=vision,
            pooled=file.size("pooling_kernel_size", 3),
            tables=tuple(Table(f"{_MODULE}.{name}", (vision.hidden_size,)) for name in names),
            output_size=text.size("hidden_size", 2304),
            pad_id=text.size("pad_token_id", 0, least=0),
        )

    @property
    def networks(self) -> Mapping[str, Network]:
        return {VISION: self.vision, PROJECTOR: RowWise(self.vision.hidden_size, self._project)}

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        grid = patches_of(pixels, self.vision.patch_size)
        x = yield from run(VISION, self.vision.inputs(grid))
        x = squares_of(x.reshape(*grid.shape[:2], -1), self.pooled).mean(1)
        x = x * self.vision.hidden_size**0.5
        if self.tables:
            bias, scale = (run.tables[table] for table in self.tables)
            x = (x - bias) * scale
        return (yield from run(PROJECTOR, [x]))

    def adapt(self, decoder: Decoder) -> Decoder:
        """A picture's rows have the per-layer embeddings of padding."""
        return replace(decoder, takes_features=True, feature_row_id=self.pad_id)

    def _project(self, ops: Ops, x: Value) -> Value:
        return record_projection(ops, x, self.vision.layer.norm.eps, self.output_size)


def record_projection(ops: Ops, x: Value, eps: float, size: int) -> Value:
    """Records the last step to the language model's embeddings."""
    scope = Scope(ops, "embed_vision", {})
    x = RmsNorm(eps, has_weight=False).record(scope, x)
    return scope.linear({"embedding_projection": size}, x, bias=False)


def _clipped_linear(scope: Scope, size: int, x: Value) -> Value:
    def clip(side: str, h: Value) -> Value:
        low, high = (Table(f"{scope.name}.{side}_{end}", ()) for end in ("min", "max"))
        return scope.ops.clamp(h, low, high)

    return clip("output", scope.linear({"linear": size}, clip("input", x), bias=False))
