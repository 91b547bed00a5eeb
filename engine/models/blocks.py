"""The blocks that families build their layers from.

A block is its own config. `record` writes its ops, and reads its weights from under the name of
the scope that it is given.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol, Self

from engine.graph.cache_layout import CacheKind, Full, Window
from engine.graph.program import Experts, Matrix, Value, Vector
from engine.graph.recorder import Ops
from engine.models.rope import Rope


@dataclass(frozen=True)
class Scope:
    """A place in a model that is being recorded."""

    ops: Ops
    name: str  # of its module in the checkpoint, such as model.layers.3.mlp
    angles: Mapping[Rope, Value]  # computed once for all the layers
    layer: int = 0

    def child(self, name: str) -> Self:
        return replace(self, name=f"{self.name}.{name}")

    def linear(
        self, sizes: dict[str, int], x: Value, bias: bool, residual: Value | None = None
    ) -> Value:
        """Records several projections of one input as one linear. `sizes` names their modules."""
        weights = tuple((f"{self.name}.{key}.weight", size) for key, size in sizes.items())
        biases = tuple((f"{self.name}.{key}.bias", size) for key, size in sizes.items())
        return self.ops.linear(
            x, Matrix(weights, x.width), Vector(biases) if bias else None, residual
        )


@dataclass(frozen=True)
class RmsNorm:
    eps: float
    offset: float = 0  # added to the stored weight

    def record(self, scope: Scope, x: Value, size: int | None = None) -> Value:
        """Normalises each run of `size` channels, which by default is the whole row."""
        weight = Vector(((f"{scope.name}.weight", size or x.width),), self.offset)
        return scope.ops.rms_norm(x, weight, self.eps)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal self-attention, with grouped queries and rotary positions."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0  # the most positions that a query sees, or 0 for all
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: RmsNorm | None = None  # of each head

    @property
    def cache(self) -> CacheKind:
        """The positions that the layer's KV cache must keep."""
        return Window(self.window) if self.window else Full()

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        scope = scope.child("self_attn")
        q_size = self.heads * self.head_dim
        kv_size = self.kv_heads * self.head_dim
        qkv = scope.linear(self.qkv_modules(q_size, kv_size), x, self.qkv_bias)
        queries, keys, values = qkv.split(q_size, kv_size, kv_size)
        keys = self._rotate(scope.child("k_norm"), keys)
        ops.store_kv(keys, values, scope.layer)
        queries = self._rotate(scope.child("q_norm"), queries)
        h = ops.attention(queries, scope.layer, self.scale, self.window)
        return scope.linear({"o_proj": x.width}, h, self.output_bias, residual)

    def qkv_modules(self, q_size: int, kv_size: int) -> dict[str, int]:
        """Returns the checkpoint's modules for the queries, keys and values, with their sizes."""
        return {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}

    def _rotate(self, norm_scope: Scope, heads: Value) -> Value:
        """Records the heads' norm, if they have one, and then RoPE."""
        if self.qk_norm:
            heads = self.qk_norm.record(norm_scope, heads, self.head_dim)
        return norm_scope.ops.rope(heads, norm_scope.angles[self.rope], self.rope.interleaved)


class FeedForward(Protocol):
    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        """Records the block within a layer's scope, and adds `residual` to its result."""


@dataclass(frozen=True)
class GatedMlp:
    size: int  # of the hidden layer
    activation: Literal["silu", "gelu"] = "silu"
    bias: bool = False
    fused: bool = False  # whether the checkpoint stores gate and up as one tensor

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        scope = scope.child("mlp")
        size = self.size
        modules = {"gate_up_proj": 2 * size} if self.fused else {"gate_proj": size, "up_proj": size}
        gate, up = scope.linear(modules, x, self.bias).split(size, size)
        activate = scope.ops.gelu_mul if self.activation == "gelu" else scope.ops.silu_mul
        return scope.linear({"down_proj": x.width}, activate(gate, up), self.bias, residual)


@dataclass(frozen=True)
class SparseMoe:
    """A mixture of experts, each of which is a gated MLP."""

    experts: int
    top_k: int  # experts for each token
    size: int  # of an expert's hidden layer
    normalize: bool = True  # whether the weights of a token's experts are scaled to sum to 1

    # The checkpoint's names. A family that has others gives them in a subclass.
    module: ClassVar[str] = "mlp"
    router: ClassVar[str] = "gate"
    projections: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        name = f"{scope.name}.{self.module}"
        # It is never quantised, since a small error in the router changes which experts run.
        router = Matrix(((f"{name}.{self.router}.weight", self.experts),), x.width, exact=True)
        routes = ops.route(ops.linear(x, router), self.top_k, self.normalize)
        gate_up, down = zip(
            *(self.expert(name, i, x.width) for i in range(self.experts)), strict=True
        )
        h = ops.experts(x, routes, Experts(gate_up), Experts(down))
        return ops.scale_add(h, 1, residual) if residual else h

    def expert(self, name: str, index: int, hidden_size: int) -> tuple[Matrix, Matrix]:
        """Returns one expert's two matrices: the gate stacked on the up, and the down."""
        gate, up, down = (f"{name}.experts.{index}.{each}.weight" for each in self.projections)
        gate_up = Matrix(((gate, self.size), (up, self.size)), hidden_size)
        return gate_up, Matrix(((down, hidden_size),), self.size)


@dataclass(frozen=True)
class DecoderLayer:
    """Attention and then a feed-forward block, each with a norm before it, as in Llama."""

    attention: Attention
    mlp: FeedForward
    norm: RmsNorm

    def record(self, scope: Scope, x: Value) -> Value:
        # Each block's last linear adds the residual, which saves a pass over the rows.
        h = self.norm.record(scope.child("input_layernorm"), x)
        x = self.attention.record(scope, h, residual=x)
        h = self.norm.record(scope.child("post_attention_layernorm"), x)
        return self.mlp.record(scope, h, residual=x)


@dataclass(frozen=True)
class SandwichLayer(DecoderLayer):
    """A layer with a norm after each block, as well as before it."""

    # The names of the norms before and after each block.
    attention_norms: tuple[str, str]
    mlp_norms: tuple[str, str]

    def record(self, scope: Scope, x: Value) -> Value:
        blocks = ((self.attention, self.attention_norms), (self.mlp, self.mlp_norms))
        for block, (before, after) in blocks:
            h = self.norm.record(scope.child(before), x)
            h = block.record(scope, h)
            h = self.norm.record(scope.child(after), h)
            x = scope.ops.scale_add(h, 1, x)
        return x
