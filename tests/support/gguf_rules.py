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


# By model_type: the architecture, and its function.
RULES = {
    "gemma4_text": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "llama4_text": ("llama4", _llama4),
    "smollm3": ("smollm3", _rope_pattern),
    "ministral3": ("mistral3", _ministral3),
    "glm4_moe": ("glm4moe", _glm4_moe),
}
