"""The blocks that families build their layers from.

A block is its own config. `record` writes its ops, and reads its weights from under the name of
the scope that it is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Protocol, Self

from engine.graph.cache_layout import CacheKind, Full, KvShape, Window
from engine.graph.program import Experts, Matrix, Value, Vector
from engine.graph.recorder import Ops
from engine.models.rope import Rope


class Features(NamedTuple):
    """A decoder's inputs for pictures."""

    mask: Value  # 1 in the rows that have features, and 0 in the others
    embeddings: Value
    after_layers: Sequence[Value]  # added to the results of the first layers


@dataclass(frozen=True)
class Scope:
    """A place in a model that is being recorded."""

    ops: Ops
    name: str  # of its module in the checkpoint, such as model.layers.3.mlp
    angles: Mapping[Rope, Value]  # computed once for all the layers
    layer: int = 0
    features: Features | None = None

    def child(self, name: str) -> Self:
        return replace(self, name=f"{self.name}.{name}")

    def of_layer(self, index: int) -> Self:
        return replace(self.child(f"layers.{index}"), layer=index)

    def vector(self, name: str, size: int) -> Vector:
        return Vector(((f"{self.name}.{name}", size),))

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
    has_weight: bool = True

    def record(self, scope: Scope, x: Value, size: int | None = None) -> Value:
        """Normalises each run of `size` channels, which by default is the whole row."""
        size = size or x.width
        weight = Vector(((f"{scope.name}.weight", size),), self.offset)
        return scope.ops.rms_norm(x, weight if self.has_weight else [1.0] * size, self.eps)


class Mixer(Protocol):
    """The block of a layer through which tokens meet: attention, or a recurrence."""

    @property
    def cache(self) -> CacheKind | None:
        """What the layer keeps of a sequence. None if it reads an earlier layer's cache."""

    @property
    def rope(self) -> Rope | None: ...

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        """Records the block within a layer's scope, and adds `residual` to its result."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal self-attention, with grouped queries and rotary positions."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int = 0  # the most positions that a query sees, or 0 for all
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: RmsNorm | None = None  # of each head
    sees_whole_pictures: bool = False  # whether a picture's tokens attend to each other both ways

    @property
    def cache(self) -> CacheKind | None:
        """The positions that the layer's KV cache must keep."""
        shape = KvShape(self.kv_heads, self.head_dim)
        return Window(self.window, shape) if self.window else Full(shape)

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        scope = scope.child("self_attn")
        queries = self.project(scope, x)
        h = self.attend(scope, self._rotate(scope.child("q_norm"), queries))
        return scope.linear({"o_proj": x.width}, h, self.output_bias, residual)

    def project(self, scope: Scope, x: Value) -> Value:
        """Stores the keys and the values, and returns the queries."""
        q_size = self.heads * self.head_dim
        kv_size = self.kv_heads * self.head_dim
        qkv = scope.linear(self.qkv_modules(q_size, kv_size), x, self.qkv_bias)
        queries, keys, values = qkv.split(q_size, kv_size, kv_size)
        scope.ops.store_kv(self._rotate(scope.child("k_norm"), keys), values, scope.layer)
        return queries

    def attend(self, scope: Scope, queries: Value) -> Value:
        both_ways = self.both_ways(scope)
        return scope.ops.attention(
            queries, scope.layer, self.scale, self.window, both_ways=both_ways
        )

    def both_ways(self, scope: Scope) -> Value | None:
        """Returns the mask of the rows that also attend ahead, if any may."""
        return scope.features.mask if scope.features and self.sees_whole_pictures else None

    def qkv_modules(self, q_size: int, kv_size: int) -> dict[str, int]:
        """Returns the checkpoint's modules for the queries, keys and values, with their sizes."""
        return {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}

    def _rotate(self, norm_scope: Scope, heads: Value) -> Value:
        """Records the heads' norm, and then RoPE, if they have them."""
        if self.qk_norm:
            heads = self.qk_norm.record(norm_scope, heads, self.head_dim)
        if not self.rope:
            return heads
        angles = norm_scope.angles[self.rope]
        return norm_scope.ops.rope(heads, angles, self.rope.interleaved, self.head_dim)


class FeedForward(Protocol):
    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        """Records the block within a layer's scope, and adds `residual` to its result."""


@dataclass(frozen=True)
class GatedMlp:
    size: int  # of the hidden layer
    activation: Literal["silu", "gelu"] = "silu"
    bias: bool = False
    fused: bool = False  # whether the checkpoint stores gate and up as one tensor
    module: str = "mlp"  # its name within the layer

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        scope = scope.child(self.module)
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
    scale: float = 1  # of the experts' sum

    # The checkpoint's names. A family that has others gives them in a subclass.
    module: ClassVar[str] = "mlp"
    router: ClassVar[str] = "gate"
    projections: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        scope = scope.child(self.module)
        h = self.mix(scope, x, self.route(scope, x))
        if residual or self.scale != 1:
            h = scope.ops.scale_add(h, self.scale, residual)
        return h

    def route(self, scope: Scope, x: Value) -> Value:
        """Records the choice of each token's experts, and their weights."""
        return scope.ops.route(self.router_logits(scope, x), self.top_k, self.normalize)

    def mix(self, scope: Scope, x: Value, routes: Value) -> Value:
        """Records the chosen experts, and their sum."""
        return scope.ops.experts(x, routes, *self.matrices(scope, x.width))

    def router_logits(self, scope: Scope, x: Value, bias: Vector | None = None) -> Value:
        # It is never quantised, since a small error in the router changes which experts run.
        parts = ((f"{scope.name}.{self.router}.weight", self.experts),)
        return scope.ops.linear(x, Matrix(parts, x.width, exact=True), bias)

    def matrices(self, scope: Scope, hidden_size: int) -> tuple[Experts, Experts]:
        """Returns every expert's gate and up, and every expert's down."""
        pairs = (self.expert(scope.name, index, hidden_size) for index in range(self.experts))
        gate_up, down = zip(*pairs, strict=True)
        return Experts(gate_up), Experts(down)

    def expert(self, name: str, index: int, hidden_size: int) -> tuple[Matrix, Matrix]:
        """Returns one expert's two matrices: the gate stacked on the up, and the down."""
        gate, up, down = (f"{name}.experts.{index}.{each}.weight" for each in self.projections)
        gate_up = Matrix(((gate, self.size), (up, self.size)), hidden_size)
        return gate_up, Matrix(((down, hidden_size),), self.size)


@dataclass(frozen=True)
class WithSharedExpert:
    """A mixture of experts, plus one that every token passes through."""

    routed: FeedForward
    shared: FeedForward

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        return self.routed.record(scope, x, self.shared.record(scope, x, residual))


@dataclass(frozen=True)
class DecoderLayer:
    """Attention and then a feed-forward block, each with a norm before it, as in Llama."""

    attention: Mixer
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
