"""GLM-4.5 to 4.7."""

from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Config, Settings, in_layers
from kvrelay.internal.checkpoint.gguf.names import DECODER, fused_experts, shared_expert

_SOFTMAX = 1  # as expert_gating_func


def _config(file: Settings, common: Config) -> Config:
    return {
        "model_type": "glm4_moe",
        "attention_bias": file.has_tensor("blk.0.attn_q.bias"),
        "use_qk_norm": file.has_tensor("blk.0.attn_q_norm.weight"),
        "first_k_dense_replace": file.count("leading_dense_block_count", 0),
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "n_shared_experts": file.size("expert_shared_count"),
        "n_group": file.count("expert_group_count", 0) or None,
        "topk_group": file.count("expert_group_used_count", 0) or None,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale") or None,
        "scoring_func": "softmax" if file.get("expert_gating_func") == _SOFTMAX else "sigmoid",
    }


_MODULES = DECODER | shared_expert("mlp.shared_experts")
_MODULES |= in_layers(
    {
        "post_attention_layernorm": "post_attention_norm",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }
)

GLM4_MOE = Architecture(_config, _MODULES, alternative=fused_experts("mlp.experts"))
