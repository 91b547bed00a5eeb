"""GLM-4.5 to 4.7: experts chosen by sigmoids, and a shared one. The MTP layer is not loaded."""

from dataclasses import dataclass, replace

from engine.graph.program import Value
from engine.models.blocks import DecoderLayer, GatedMlp, Scope, SparseMoe, WithSharedExpert
from engine.models.common import (
    causal_lm,
    expert_counts,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


@dataclass(frozen=True, kw_only=True)
class GlmMoe(SparseMoe):
    groups: int
    top_groups: int  # that a token's experts may come from

    def route(self, scope: Scope, x: Value) -> Value:
        logits = self.router_logits(scope, x)
        bias = scope.vector("gate.e_score_correction_bias", self.experts)
        return scope.ops.sigmoid_route(
            logits, self.top_k, self.normalize, bias, self.groups, self.top_groups
        )


def glm4_moe(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=8, rms_norm_eps=1e-5, partial_rotary_factor=0.5)
    file.expect("scoring_func", "sigmoid")
    norm = read_norm(file)
    attention = replace(
        read_attention(file, partial_rotary=True),
        qkv_bias=file.flag("attention_bias"),
        qk_norm=norm if file.flag("use_qk_norm") else None,
    )
    dense = DecoderLayer(attention, read_mlp(file), norm)
    sparse = DecoderLayer(attention, _mixture(file), norm)
    first_sparse = file.size("first_k_dense_replace", 1, least=0)
    return causal_lm(
        file, [dense if i < first_sparse else sparse for i in range(layer_count(file))]
    )


def _mixture(file: ConfigFile) -> WithSharedExpert:
    experts, top_k = expert_counts(file, file.size("n_routed_experts", 128), 8)
    size = file.size("moe_intermediate_size", 1408)
    groups = file.size("n_group", 1)
    if experts % groups or experts < 2 * groups:
        file.lacks("n_group", f"a number that divides its {experts} experts into two or more each")
    top_groups = file.size("topk_group", 1)
    if top_groups > groups or top_groups * experts // groups < top_k:
        file.lacks("topk_group", f"enough of its {groups} groups to hold a token's {top_k} experts")
    routed = GlmMoe(
        experts,
        top_k,
        size,
        normalize=file.flag("norm_topk_prob", True),
        scale=file.number("routed_scaling_factor", 1),
        groups=groups,
        top_groups=top_groups,
    )
    shared = GatedMlp(size * file.size("n_shared_experts", 1), module="mlp.shared_experts")
    return WithSharedExpert(routed, shared)
