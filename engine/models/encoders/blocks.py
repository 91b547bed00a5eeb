"""The blocks of a transformer that attends both ways. They know nothing of tokens.

As in engine/models/blocks.py, a block is its own config. Module names are within a layer's scope.
"""

from dataclasses import dataclass

from engine.graph.program import Table, Value, Vector
from engine.models.blocks import Scope
from engine.models.config_file import ConfigFile
from engine.models.rope import Rope
from kvrelay.internal.errors import SetupError


@dataclass(frozen=True)
class LayerNorm:
    eps: float
    bias: bool = True

    def record(self, scope: Scope, x: Value) -> Value:
        weight = Vector(((f"{scope.name}.weight", x.width),))
        bias = Vector(((f"{scope.name}.bias", x.width),)) if self.bias else None
        return scope.ops.layer_norm(x, weight, bias, self.eps)


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """Attention of every row to every other of its sequence."""

    heads: int
    head_dim: int
    qkv: tuple[str, ...]  # three modules, or one that has all three
    output: str
    bias: bool = True
    rope: Rope | None = None
    window: int = 0  # a query sees the keys that are less than this far from it, or with 0 all
    distance_bias: Table | None = None

    def mix(self, scope: Scope, x: Value) -> Value:
        """Records all but the output's projection."""
        ops = scope.ops
        size = self.heads * self.head_dim
        modules = dict.fromkeys(self.qkv, 3 * size // len(self.qkv))
        queries, keys, values = scope.linear(modules, x, self.bias).split(size, size, size)
        if self.rope:
            queries = ops.rope(queries, scope.angles[self.rope])
            keys = ops.rope(keys, scope.angles[self.rope])
        scale = self.head_dim**-0.5
        return ops.self_attention(
            queries, keys, values, scale, self.window, bias=self.distance_bias
        )

    def project(self, scope: Scope, mixed: Value, residual: Value) -> Value:
        return scope.linear({self.output: residual.width}, mixed, self.bias, residual)


@dataclass(frozen=True, kw_only=True)
class GeluMlp:
    size: int  # of the hidden layer
    up: str
    down: str
    bias: bool = True
    gated: bool = False  # whether `up` has the gate's outputs and then as many of its own
    approximate: bool = False  # whether it has the tanh form of GELU

    def record(self, scope: Scope, x: Value, residual: Value) -> Value:
        if self.gated:
            both = scope.linear({self.up: 2 * self.size}, x, self.bias)
            gate = scope.ops.gelu_mul if self.approximate else scope.ops.erf_gelu_mul
            hidden = gate(*both.split(self.size, self.size))
        else:
            activate = scope.ops.tanh_gelu if self.approximate else scope.ops.gelu
            hidden = activate(scope.linear({self.up: self.size}, x, self.bias))
        return scope.linear({self.down: x.width}, hidden, self.bias, residual)


@dataclass(frozen=True, kw_only=True)
class EncoderLayer:
    """Attention and then an MLP. Each has a norm before it, or one after its residual."""

    attention: SelfAttention
    mlp: GeluMlp
    norm: LayerNorm
    attention_norm: str | None
    mlp_norm: str
    norm_first: bool

    def record(self, scope: Scope, x: Value, sampled_only: bool = False) -> Value:
        """With `sampled_only` the result has only the sampled rows, which saves most of a layer."""
        before = (self.attention_norm, self.mlp_norm) if self.norm_first else (None, None)
        after = (None, None) if self.norm_first else (self.attention_norm, self.mlp_norm)

        mixed = self.attention.mix(scope, self._normed(scope, before[0], x))
        if sampled_only:
            mixed = scope.ops.sample_rows(mixed)
            x = scope.ops.sample_rows(x)
        x = self._normed(scope, after[0], self.attention.project(scope, mixed, residual=x))
        x = self.mlp.record(scope, self._normed(scope, before[1], x), residual=x)
        return self._normed(scope, after[1], x)

    def _normed(self, scope: Scope, module: str | None, x: Value) -> Value:
        return self.norm.record(scope.child(module), x) if module else x


def read_heads(file: ConfigFile) -> tuple[int, int]:
    """Returns how many heads there are, and the size of each."""
    heads = file.size("num_attention_heads")
    head_dim, rest = divmod(file.size("hidden_size"), heads)
    if rest:
        raise SetupError("In config.json, num_attention_heads must divide hidden_size.")
    return heads, head_dim
