"""Granite 3, Granite-MoE and Granite 4."""

from kvrelay.internal.checkpoint.gguf.architecture import (
    Architecture,
    Config,
    Origin,
    Settings,
    in_layers,
)
from kvrelay.internal.checkpoint.gguf.names import A_LOG, PERMUTED, biases

_KV_HEADS = "attention.head_count_kv"  # 0 in a recurrent layer


def _granite(file: Settings, common: Config) -> Config:
    return biases(file) | {
        "model_type": "granitemoe" if "num_local_experts" in common else "granite",
        "attention_multiplier": file.get("attention.scale") or common["head_dim"] ** -0.5,
        "embedding_multiplier": file.get("embedding_scale"),
        "residual_multiplier": file.get("residual_scale"),
        "logits_scaling": file.get("logit_scale"),
        # For Granite, llama.cpp takes this key as the switch of RoPE itself.
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
    }


def _hybrid(file: Settings, common: Config) -> Config:
    layer_types = ["attention" if heads else "mamba" for heads in file.by_layer(_KV_HEADS)]
    mlp_size = file.size("feed_forward_length")

    def any_layer_has(name: str) -> bool:
        return any(file.has_tensor(f"blk.{layer}.{name}") for layer in range(file.layers))

    return _granite(file, common) | {
        "model_type": "granitemoehybrid",
        "layer_types": layer_types,
        "attention_bias": any_layer_has("attn_q.bias"),
        "num_local_experts": file.count("expert_count", 0),
        "shared_intermediate_size": file.size("expert_shared_feed_forward_length", mlp_size),
        "mamba_d_conv": file.size("ssm.conv_kernel"),
        "mamba_d_state": file.size("ssm.state_size"),
        "mamba_n_groups": file.size("ssm.group_count"),
        "mamba_n_heads": file.size("ssm.time_step_rank"),
        "mamba_expand": file.size("ssm.inner_size") // common["hidden_size"],
        "mamba_conv_bias": any_layer_has("ssm_conv1d.bias"),
        "mamba_proj_bias": any_layer_has("ssm_in.bias"),
    }


_MODULES = PERMUTED | in_layers(
    {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": Origin(("ffn_gate_exps", "ffn_up_exps")),
        "block_sparse_moe.output_linear": "ffn_down_exps",
    }
)
_HYBRID_MODULES = _MODULES | in_layers(
    {
        "shared_mlp.input_linear": Origin(("ffn_gate_shexp", "ffn_up_shexp")),
        "shared_mlp.output_linear": "ffn_down_shexp",
        "mamba.in_proj": "ssm_in",
        "mamba.conv1d": "ssm_conv1d",
        "mamba.A_log": A_LOG,
        "mamba.dt_bias": "ssm_dt.bias",
        "mamba.D": "ssm_d",
        "mamba.norm": "ssm_norm",
        "mamba.out_proj": "ssm_out",
    }
)
_WITHOUT_EXPERTS = in_layers(
    {
        "shared_mlp.input_linear": Origin(("ffn_gate", "ffn_up")),
        "shared_mlp.output_linear": "ffn_down",
    }
)

GRANITE = Architecture(_granite, _MODULES)
HYBRID = Architecture(_hybrid, _HYBRID_MODULES, _WITHOUT_EXPERTS, varying=(_KV_HEADS,))
