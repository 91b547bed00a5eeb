"""Qwen3.5, its mixture and Qwen3-Next."""

from kvrelay.internal.checkpoint.gguf.architecture import (
    Architecture,
    Config,
    Origin,
    Settings,
    in_layers,
)
from kvrelay.internal.checkpoint.gguf.names import (
    A_LOG,
    DECODER,
    fused_experts,
    less_one,
    shared_expert,
)


def _qwen3_5(file: Settings, common: Config) -> Config:
    has_experts = "num_local_experts" in common
    return _config(file, common) | {
        "model_type": "qwen3_5_moe_text" if has_experts else "qwen3_5_text",
        # The converter has reordered the heads. That cannot be undone in the columns of out_proj,
        # since a block of codes spans two heads.
        "linear_heads_tiled": True,
    }


def _qwen3_next(file: Settings, common: Config) -> Config:
    # Only the first files kept the checkpoint's in_proj_qkvz, as ssm_in.
    fused = any(name.endswith(".ssm_in.weight") for name in file.header.tensors)
    return _config(file, common) | {"model_type": "qwen3_next", "linear_qkvz_fused": fused}


def _config(file: Settings, common: Config) -> Config:
    heads = file.size("ssm.time_step_rank")
    config: Config = {
        "use_mrope": None,  # in text, all of its axes have the token's position
        "full_attention_interval": file.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // heads,
    }
    if file.get("attention.recurrent_layers") is not None:
        recurrent = file.by_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if r else "full_attention" for r in recurrent]
    if "num_local_experts" in common:
        config["moe_intermediate_size"] = file.size("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = file.size("expert_shared_feed_forward_length")
    return config


def _qkv_rows(config: Config) -> range:
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return range(2 * keys + config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _gate_rows(config: Config) -> range:
    start = _qkv_rows(config).stop
    return range(start, start + config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _beta_rows(config: Config) -> range:
    return range(config["linear_num_value_heads"])


def _alpha_rows(config: Config) -> range:
    return range(config["linear_num_value_heads"], 2 * config["linear_num_value_heads"])


_MODULES = DECODER | shared_expert("mlp.shared_expert") | {"model.norm": less_one("output_norm")}
_MODULES |= in_layers(
    {
        "input_layernorm": less_one("attn_norm"),
        "post_attention_layernorm": less_one("post_attention_norm"),
        "self_attn.q_norm": less_one("attn_q_norm"),
        "self_attn.k_norm": less_one("attn_k_norm"),
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": A_LOG,
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
)
# Later converters stack the projections that share an input.
_STACKED = fused_experts("mlp.experts") | in_layers(
    {
        "linear_attn.in_proj_qkv": Origin(("attn_qkv_gate",), _qkv_rows),
        "linear_attn.in_proj_z": Origin(("attn_qkv_gate",), _gate_rows),
        "linear_attn.in_proj_b": Origin(("ssm_beta_alpha",), _beta_rows),
        "linear_attn.in_proj_a": Origin(("ssm_beta_alpha",), _alpha_rows),
    }
)

QWEN3_5 = Architecture(_qwen3_5, _MODULES, alternative=_STACKED)
QWEN3_NEXT = Architecture(_qwen3_next, _MODULES, alternative=_STACKED)
