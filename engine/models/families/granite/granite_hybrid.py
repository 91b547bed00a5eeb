"""Granite 4: mostly Mamba 2 layers, attention with no RoPE, and a shared MLP beside any experts."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from engine.graph.cache_layout import State
from engine.graph.program import Value, Vector
from engine.models.blocks import (
    Attention,
    FeedForward,
    RmsNorm,
    Scope,
    WithSharedExpert,
)
from engine.models.common import (
    causal_lm,
    expert_counts,
    read_attention,
    read_mlp,
    read_norm,
    with_attention_bias,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.families.granite.granite import GraniteLayer, GraniteMoe
from engine.models.hybrid import checked_head_dim, read_recurrent_layers, read_taps

# transformers writes infinity in either way.
_NO_STEP_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}])


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """A state-space layer. All its heads share one key and one query."""

    heads: int
    head_dim: int
    state_dim: int  # of the key and the query
    taps: int
    conv_bias: bool
    bias: bool
    norm: RmsNorm

    cache: ClassVar[State] = State()
    rope: ClassVar[None] = None

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        scope = scope.child("mamba")
        inner = self.heads * self.head_dim
        channels = inner + 2 * self.state_dim
        sizes = (inner, channels, self.heads)
        gate, h, dt = scope.linear({"in_proj": sum(sizes)}, x, self.bias).split(*sizes)

        weight = Vector(((f"{scope.name}.conv1d.weight", channels),), taps=self.taps)
        bias = scope.vector("conv1d.bias", channels) if self.conv_bias else None
        h = ops.causal_conv(h, weight, bias, scope.layer)
        values, keys, queries = h.split(inner, self.state_dim, self.state_dim)
        a_log, dt_bias, skip = (scope.vector(n, self.heads) for n in ("A_log", "dt_bias", "D"))
        h = ops.selective_scan(queries, keys, values, dt, a_log, dt_bias, skip, 1, scope.layer)

        h = self.norm.record(scope.child("norm"), ops.silu_mul(gate, h))
        return scope.linear({"out_proj": x.width}, h, self.bias, residual)


@dataclass(frozen=True)
class SharedMlp:
    """A gated MLP under Granite's names."""

    size: int

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        scope = scope.child("shared_mlp")
        both = scope.linear({"input_linear": 2 * self.size}, x, bias=False)
        h = scope.ops.silu_mul(*both.split(self.size, self.size))
        return scope.linear({"output_linear": x.width}, h, bias=False, residual=residual)


def granite_moe_hybrid(file: ConfigFile) -> ModelConfig:
    recurrent = read_recurrent_layers(file, default=lambda layer: True)
    attention = _attention(file)
    mlp = _mlp(file)
    scale = file.number("residual_multiplier", 1)
    layers = [
        GraniteLayer(_mamba(file) if is_recurrent else attention, mlp, read_norm(file), scale)
        for is_recurrent in recurrent
    ]
    return causal_lm(
        file,
        layers,
        embedding_scale=file.number("embedding_multiplier", 1),
        logit_scale=1 / file.number("logits_scaling", 1),
    )


def _attention(file: ConfigFile) -> Attention:
    file.expect("position_embedding_type", "nope", "rope")
    attention = with_attention_bias(file, read_attention(file))
    rope = attention.rope if file.get("position_embedding_type") == "rope" else None
    return replace(attention, scale=file.number("attention_multiplier", 1), rope=rope)


def _mamba(file: ConfigFile) -> Mamba2:
    file.expect("mamba_n_groups", 1)
    file.expect("time_step_limit", *_NO_STEP_LIMITS)
    heads = file.size("mamba_n_heads", 128)
    head_dim = file.size("mamba_expand", 2) * file.size("hidden_size") // heads
    if file.get("mamba_d_head", "auto") not in ("auto", head_dim):
        file.lacks("mamba_d_head", "mamba_expand * hidden_size / mamba_n_heads")
    return Mamba2(
        heads=heads,
        head_dim=checked_head_dim(file, "mamba_d_head", head_dim),
        state_dim=checked_head_dim(file, "mamba_d_state", file.size("mamba_d_state", 256)),
        taps=read_taps(file, "mamba_d_conv"),
        conv_bias=file.flag("mamba_conv_bias", True),
        bias=file.flag("mamba_proj_bias"),
        norm=read_norm(file),
    )


def _mlp(file: ConfigFile) -> FeedForward:
    expert_size = read_mlp(file).size
    shared = SharedMlp(file.size("shared_intermediate_size", 1024))
    if not file.size("num_local_experts", 8, least=0):
        return shared
    return WithSharedExpert(GraniteMoe(*expert_counts(file, 8, 2), expert_size), shared)
