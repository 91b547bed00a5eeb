"""Qwen3.5, its mixture and Qwen3-Next. Three layers in four are Gated DeltaNet, and not attention.

Qwen3.6 and Qwen3.8 are Qwen3.5 by their model_type. No head for multi-token prediction is read.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from engine.graph.cache_layout import State
from engine.graph.program import Matrix, Value, Vector
from engine.graph.recorder import Ops
from engine.models.blocks import (
    Attention,
    DecoderLayer,
    FeedForward,
    GatedMlp,
    RmsNorm,
    Scope,
    SparseMoe,
    WithSharedExpert,
)
from engine.models.common import (
    causal_lm,
    expert_counts,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
    with_attention_bias,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.families.qwen.qwen import sparse_layers
from engine.models.families.qwen.qwen_vl import text_rope
from engine.models.hybrid import checked_head_dim, read_recurrent_layers, read_taps


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Linear attention under the delta rule. A short convolution comes first, and a gate last."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: RmsNorm  # of each head's result
    tiled: bool = False  # whether the heads take the key heads in turn, as in GGUF files
    # Qwen3-Next stores each of these pairs as one tensor, in a run of rows for each key head.
    fused_qkvz: bool = False
    fused_ba: bool = False

    cache: ClassVar[State] = State()
    rope: ClassVar[None] = None

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        scope = scope.child("linear_attn")
        key_size = self.key_heads * self.key_dim
        sizes = (key_size, key_size, self.heads * self.value_dim)
        qkv, gate = self._qkv_and_gate(scope, x, sizes)
        weight = Vector(((f"{scope.name}.conv1d.weight", qkv.width),), taps=self.taps)
        queries, keys, values = ops.causal_conv(qkv, weight, None, scope.layer).split(*sizes)

        beta, dt = self._beta_and_dt(scope, x)
        a_log = scope.vector("A_log", self.heads)
        dt_bias = scope.vector("dt_bias", self.heads)
        h = ops.gated_delta_rule(
            queries, keys, values, dt, beta, a_log, dt_bias, self.key_heads, self.tiled, scope.layer
        )
        h = ops.silu_mul(gate, self.norm.record(scope.child("norm"), h, self.value_dim))
        return scope.linear({"out_proj": x.width}, h, bias=False, residual=residual)

    def _qkv_and_gate(self, scope: Scope, x: Value, sizes: Sequence[int]) -> list[Value]:
        qkv_size = sum(sizes)
        gate_size = sizes[-1]
        if self.fused_qkvz:
            both = scope.linear({"in_proj_qkvz": qkv_size + gate_size}, x, bias=False)
            both = _ungroup(scope.ops, both, self.key_heads, [*sizes, gate_size])
            return both.split(qkv_size, gate_size)
        # Two linears, since quantised checkpoints often give them different widths.
        modules = ({"in_proj_qkv": qkv_size}, {"in_proj_z": gate_size})
        return [scope.linear(module, x, bias=False) for module in modules]

    def _beta_and_dt(self, scope: Scope, x: Value) -> list[Value]:
        modules = ("in_proj_ba",) if self.fused_ba else ("in_proj_b", "in_proj_a")
        parts = tuple((f"{scope.name}.{m}.weight", 2 * self.heads // len(modules)) for m in modules)
        # It is never quantised: it is tiny, and an error in a decay compounds.
        both = scope.ops.linear(x, Matrix(parts, x.width, exact=True))
        if self.fused_ba:
            both = _ungroup(scope.ops, both, self.key_heads, [self.heads, self.heads])
        return both.split(self.heads, self.heads)


class GatedAttention(Attention):
    """In q_proj each head's query is followed by a gate for the head's result."""

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        scope = scope.child("self_attn")
        q_size = self.heads * self.head_dim
        kv_size = self.kv_heads * self.head_dim
        qkv = scope.linear(self.qkv_modules(2 * q_size, kv_size), x, self.qkv_bias)
        both, keys, values = qkv.split(2 * q_size, kv_size, kv_size)
        ops.store_kv(self._rotate(scope.child("k_norm"), keys), values, scope.layer)
        queries = ops.gather_columns(both, self.head_dim, range(0, 2 * self.heads, 2))
        gate = ops.gather_columns(both, self.head_dim, range(1, 2 * self.heads, 2))
        h = self.attend(scope, self._rotate(scope.child("q_norm"), queries))
        h = ops.sigmoid_mul(gate, h)
        return scope.linear({"o_proj": x.width}, h, self.output_bias, residual)


@dataclass(frozen=True)
class GatedSharedExpert:
    """An MLP whose result is weighed by one gate for each token."""

    size: int

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        weight = Matrix(((f"{scope.name}.mlp.shared_expert_gate.weight", 1),), x.width, exact=True)
        h = GatedMlp(self.size, module="mlp.shared_expert").record(scope, x)
        h = ops.sigmoid_mul(ops.linear(x, weight), h)
        return ops.scale_add(h, 1, residual) if residual else h


def qwen3_5_text(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=4)
    return _model(file, _delta_net(file), [read_mlp(file)] * layer_count(file))


def qwen3_5_moe_text(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=2)
    file.expect("norm_topk_prob", True)
    moe = _moe(file, *expert_counts(file, 256, 8))
    return _model(file, _delta_net(file), [moe] * layer_count(file))


def qwen3_next(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=2, intermediate_size=5632)
    moe = _moe(file, *expert_counts(file, 512, 10))
    dense = read_mlp(file)
    mlps = [moe if is_sparse else dense for is_sparse in sparse_layers(file)]
    fused = file.flag("linear_qkvz_fused", True)  # only a GGUF file's config has this key
    return _model(file, replace(_delta_net(file), fused_qkvz=fused, fused_ba=True), mlps)


def _model(file: ConfigFile, delta_net: GatedDeltaNet, mlps: Sequence[FeedForward]) -> ModelConfig:
    norm = replace(read_norm(file), offset=1)
    attention = _attention(file, norm)
    every = file.size("full_attention_interval", 4)
    recurrent = read_recurrent_layers(file, default=lambda layer: (layer + 1) % every > 0)
    layers = [
        DecoderLayer(delta_net if is_recurrent else attention, mlp, norm)
        for is_recurrent, mlp in zip(recurrent, mlps, strict=True)
    ]
    return causal_lm(file, layers)


def _attention(file: ConfigFile, norm: RmsNorm) -> GatedAttention:
    file.defaults(head_dim=256, partial_rotary_factor=0.25)
    file.expect("attn_output_gate", True)
    rope = text_rope(file)
    plain = with_attention_bias(file, read_attention(file, rope=rope, partial_rotary=True))
    return GatedAttention(**vars(replace(plain, qk_norm=norm)))


def _delta_net(file: ConfigFile) -> GatedDeltaNet:
    file.expect("hidden_act", "silu", "swish")
    file.expect("output_gate_type", "silu", "swish")
    heads = file.size("linear_num_value_heads", 32)
    key_heads = file.size("linear_num_key_heads", 16)
    if heads % key_heads:
        file.lacks("linear_num_value_heads", "a multiple of linear_num_key_heads")
    key_dim, value_dim = (
        checked_head_dim(file, key, file.size(key, 128))
        for key in ("linear_key_head_dim", "linear_value_head_dim")
    )
    return GatedDeltaNet(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        taps=read_taps(file, "linear_conv_kernel_dim"),
        norm=read_norm(file),
        # Only a GGUF file's config has this key.
        tiled=file.flag("linear_heads_tiled") and heads > key_heads,
    )


def _moe(file: ConfigFile, experts: int, top_k: int) -> FeedForward:
    size = file.size("moe_intermediate_size", 512)
    routed = SparseMoe(experts, top_k, size, normalize=file.flag("norm_topk_prob", True))
    shared = GatedSharedExpert(file.size("shared_expert_intermediate_size", 512))
    return WithSharedExpert(routed, shared)


def _ungroup(ops: Ops, x: Value, groups: int, sizes: Sequence[int]) -> Value:
    """Reorders `groups` runs of columns, which each have a share of every part, into whole parts.

    With 2 groups and sizes [2, 4], the columns a b b a b b become a a b b b b.
    """
    run = math.gcd(*sizes) // groups
    bounds = [0, *itertools.accumulate(size // groups // run for size in sizes)]
    order = [
        group * bounds[-1] + index
        for start, stop in itertools.pairwise(bounds)
        for group in range(groups)
        for index in range(start, stop)
    ]
    return ops.gather_columns(x, run, order)
