"""What llama.cpp's converter does for single families, beyond its rules for all.

Each function takes the config and the tensors. It changes the tensors, and returns more metadata.
"""

import numpy as np


def _rename(tensors, old, new):
    for name in [name for name in tensors if name.endswith(old)]:
        tensors[name.removesuffix(old) + new] = tensors.pop(name)


def _in_gguf(tensors, ending):
    """Takes out the tensors whose names end so. Yields each with its layer's name in GGUF."""
    for name in [name for name in tensors if name.endswith(ending)]:
        yield f"blk.{name.split('.')[2]}", tensors.pop(name)


def _gemma4(config, tensors):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    own = config["per_layer_config"]
    last = own[max(own, key=int)]
    kv_heads = config["num_key_value_heads"]
    size = config["intermediate_size"]
    wide = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]  # layers
    pairs = last["head_dim"] // 2
    turned = int(pairs * config["partial_rotary_factor"])
    tensors["rope_freqs.weight"] = np.float32([1] * turned + [1e30] * (pairs - turned))
    for ending, name in {
        "layer_scalar": "layer_output_scale.weight",
        "gate_up_proj": "ffn_gate_up_exps.weight",
        "down_proj": "ffn_down_exps.weight",
        "router.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
    }.items():
        tensors |= {f"{layer}.{name}": each for layer, each in _in_gguf(tensors, ending)}
    return {
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.key_length": last["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [
            kv_heads if each else last.get("num_key_value_heads", kv_heads) for each in slides
        ],
        "rope.dimension_count": last["head_dim"],
        "feed_forward_length": [size] * (len(slides) - wide) + [2 * size] * wide,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "expert_used_count": config["top_k_experts"] or 0,
        "final_logit_softcapping": config["final_logit_softcapping"],
    }


def _gpt_oss(config, tensors):
    _rename(tensors, "sinks", "sinks.weight")
    for ending, kind in (("_bias", "bias"), ("", "weight")):
        for layer, stack in _in_gguf(tensors, f"gate_up_proj{ending}"):
            tensors[f"{layer}.ffn_gate_exps.{kind}"] = stack[..., ::2].swapaxes(1, -1)
            tensors[f"{layer}.ffn_up_exps.{kind}"] = stack[..., 1::2].swapaxes(1, -1)
        for layer, stack in _in_gguf(tensors, f"down_proj{ending}"):
            tensors[f"{layer}.ffn_down_exps.{kind}"] = stack.swapaxes(1, -1)
    return {"expert_feed_forward_length": config["intermediate_size"]}


def _llama4(config, tensors):
    for layer, stack in _in_gguf(tensors, "gate_up_proj"):
        gate, up = np.split(stack.swapaxes(1, 2), 2, 1)
        tensors |= {f"{layer}.ffn_gate_exps.weight": gate, f"{layer}.ffn_up_exps.weight": up}
    for layer, stack in _in_gguf(tensors, "down_proj"):
        tensors[f"{layer}.ffn_down_exps.weight"] = stack.swapaxes(1, 2)
    return _rope_pattern(config, tensors) | {
        "feed_forward_length": config["intermediate_size_mlp"],
        "expert_feed_forward_length": config["intermediate_size"],
        "interleave_moe_layer_step": config["interleave_moe_layer_step"],
    }


def _rope_pattern(config, tensors):
    return {"attention.rope_pattern": list(map(bool, config["no_rope_layers"]))}


def _ministral3(config, tensors):
    return {
        "rope.scaling.yarn_log_multiplier": config["mscale_all_dim"],
        "attention.temperature_scale": config["llama_4_scaling_beta"],
    }


def _glm4_moe(config, tensors):
    _rename(tensors, "e_score_correction_bias", "e_score_correction.bias")
    keys = {
        "expert_count": "n_routed_experts",
        "expert_shared_count": "n_shared_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
        "leading_dense_block_count": "first_k_dense_replace",
    }
    return {key: config[ours] for key, ours in keys.items()}


def _as_recurrent(tensors):
    _rename(tensors, "dt_bias", "dt_proj.bias")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensors[name] = -np.exp(tensor)
        if name.endswith("conv1d.weight"):
            tensors[name] = tensor[:, 0]


def _qwen3_next(config, tensors):
    """It keeps in_proj_qkvz whole, as the first files did."""
    _as_recurrent(tensors)
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = tensor + 1
        if "shared_expert_gate" in name:
            tensors[name] = tensor[0]  # as llama-quantize leaves it
    heads = config["linear_num_value_heads"]
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config["linear_value_head_dim"],
        "full_attention_interval": config["layer_types"].index("full_attention") + 1,
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size", 0),
    }


def _qwen3_5(config, tensors):
    """Makes the heads take the key heads in turn."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    values = heads * config["linear_value_head_dim"]

    def tiled(tensor, count):
        """Reorders the last `count` rows."""
        first, last = np.split(tensor, [len(tensor) - count])
        grouped = last.reshape(key_heads, heads // key_heads, -1)
        return np.concatenate([first, grouped.swapaxes(0, 1).reshape(last.shape)])

    for name, tensor in tensors.items():
        module = name.partition("linear_attn.")[2].removesuffix(".weight")
        if module in ("in_proj_qkv", "in_proj_z", "conv1d"):
            tensors[name] = tiled(tensor, values)
        elif module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            tensors[name] = tiled(tensor, heads)
        elif module == "out_proj":
            tensors[name] = tiled(tensor.T, values).T
    return _qwen3_next(config, tensors) | {"rope.dimension_sections": [11, 11, 10, 0]}


def _granite_hybrid(config, tensors):
    _as_recurrent(tensors)
    kind = "_shexp" * bool(config["num_local_experts"])
    for layer, both in _in_gguf(tensors, "shared_mlp.input_linear.weight"):
        for part, half in zip(("gate", "up"), np.split(both, 2), strict=True):
            tensors[f"{layer}.ffn_{part}{kind}.weight"] = half
    for layer, down in _in_gguf(tensors, "shared_mlp.output_linear.weight"):
        tensors[f"{layer}.ffn_down{kind}.weight"] = down
    attends = [kind == "attention" for kind in config["layer_types"]]
    return {
        "attention.head_count_kv": [config["num_key_value_heads"] * each for each in attends],
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
        "ssm.conv_kernel": config["mamba_d_conv"],
        "ssm.state_size": config["mamba_d_state"],
        "ssm.group_count": config["mamba_n_groups"],
        "ssm.time_step_rank": config["mamba_n_heads"],
        "ssm.inner_size": config["mamba_expand"] * config["hidden_size"],
    }


# By model_type: the architecture, and its function.
RULES = {
    "gemma4_text": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "llama4_text": ("llama4", _llama4),
    "smollm3": ("smollm3", _rope_pattern),
    "ministral3": ("mistral3", _ministral3),
    "glm4_moe": ("glm4moe", _glm4_moe),
    "qwen3_5_text": ("qwen35", _qwen3_5),
    "qwen3_5_moe_text": ("qwen35moe", _qwen3_5),
    "qwen3_next": ("qwen3next", _qwen3_next),
    "granitemoehybrid": ("granitehybrid", _granite_hybrid),
}
