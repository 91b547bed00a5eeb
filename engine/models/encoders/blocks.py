"""The blocks of a transformer that attends both ways. They know nothing of tokens.

As in engine/models/blocks.py, a block is its own config. Module names are within a layer's scope.
"""

import math
from dataclasses import dataclass

from engine.graph.program import Table, Value
from engine.graph.recorder import ZERO_COLUMNS, Ops
from engine.models.blocks import GatedMlp, RmsNorm, Scope
from engine.models.config_file import ConfigFile
from engine.models.rope import Rope
from kvrelay.internal.errors import SetupError

_HEAD_MULTIPLE = 16  # of the sizes that attention's kernels take


@dataclass(frozen=True)
class LayerNorm:
    eps: float
    bias: bool = True

    def record(self, scope: Scope, x: Value, size: int | None = None) -> Value:
        """Normalises each run of `size` channels, which by default is the whole row."""
        size = size or x.width
        bias = scope.vector("bias", size) if self.bias else None
        return scope.ops.layer_norm(x, scope.vector("weight", size), bias, self.eps)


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
    scale: float | None = None  # of the scores, if not the usual
    key_counts: Value | None = None  # as the op self_attention takes them

    @property
    def padded_dim(self) -> int:
        """The size that zeros pad a head to, in attention alone. Towers have heads of 72 or 88."""
        return math.ceil(self.head_dim / _HEAD_MULTIPLE) * _HEAD_MULTIPLE

    def recorder(self) -> Ops:
        """Begins a program that has these heads, and no cache."""
        return Ops(0, self.heads, self.padded_dim)

    def mix(self, scope: Scope, x: Value) -> Value:
        """Records all but the output's projection."""
        size = self.heads * self.head_dim
        modules = dict.fromkeys(self.qkv, 3 * size // len(self.qkv))
        return self.attend(scope, *scope.linear(modules, x, self.bias).split(size, size, size))

    def attend(self, scope: Scope, queries: Value, keys: Value, values: Value) -> Value:
        """Records RoPE, and attention itself."""
        ops = scope.ops
        if rope := self.rope:
            queries = ops.rope(queries, scope.angles[rope], rope.interleaved, self.head_dim)
            keys = ops.rope(keys, scope.angles[rope], rope.interleaved, self.head_dim)
        mixed = ops.self_attention(
            _resize_heads(ops, queries, self.head_dim, self.padded_dim),
            _resize_heads(ops, keys, self.head_dim, self.padded_dim),
            _resize_heads(ops, values, self.head_dim, self.padded_dim),
            self.scale or self.head_dim**-0.5,
            self.window,
            bias=self.distance_bias,
            key_counts=self.key_counts,
        )
        return _resize_heads(ops, mixed, self.padded_dim, self.head_dim)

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
    mlp: GeluMlp | GatedMlp
    norm: LayerNorm | RmsNorm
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


def _resize_heads(ops: Ops, x: Value, dim: int, new_dim: int) -> Value:
    """Pads each head with zeros, or cuts off its end."""
    if dim == new_dim:
        return x
    run = math.gcd(dim, new_dim)
    order = [
        (head + column) // run if column < dim else ZERO_COLUMNS
        for head in range(0, x.width, dim)
        for column in range(0, new_dim, run)
    ]
    return ops.gather_columns(x, run, order)


def read_heads(file: ConfigFile, key: str = "num_attention_heads") -> tuple[int, int]:
    """Returns how many heads there are, and the size of each."""
    heads = file.size(key)
    head_dim, rest = divmod(file.size("hidden_size"), heads)
    if rest:
        raise SetupError(f"In config.json, {key} must divide hidden_size.")
    return heads, head_dim
