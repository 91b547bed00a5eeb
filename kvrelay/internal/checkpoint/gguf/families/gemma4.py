"""Gemma 4, whose layers differ in their heads and their MLPs."""

from collections.abc import Iterator

from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Config, Settings, in_layers
from kvrelay.internal.checkpoint.gguf.names import DECODER, biases, fused_experts, layer_types

_KV_HEADS = "attention.head_count_kv"
_MLP_SIZE = "feed_forward_length"
_UNTURNED = 1e20  # a divisor so large stands for a pair of channels that RoPE leaves alone


def _config(file: Settings, common: Config) -> Config:
    kinds = layer_types(file, period=6)
    is_global = [kind == "full_attention" for kind in kinds]
    local_dim = file.size("attention.key_length_swa")
    per_layer = {
        str(layer): {
            "head_dim": common["head_dim"] if is_global[layer] else local_dim,
            "num_key_value_heads": kv_heads,
        }
        for layer, kv_heads in enumerate(file.by_layer(_KV_HEADS))
    }
    first_global = is_global.index(True) if any(is_global) else 0
    mlp_sizes = file.by_layer(_MLP_SIZE)
    table = file.header.tensors.get("per_layer_token_embd.weight")
    return {
        "model_type": "gemma4_text",
        "attention_bias": biases(file)["attention_bias"],
        "layer_types": kinds,
        "sliding_window": file.count("attention.sliding_window"),
        "head_dim": local_dim,
        "per_layer_config": per_layer,
        "attention_k_eq_v": not file.has_tensor(f"blk.{first_global}.attn_v.weight"),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table and table.shape[0],
        **_ropes(file, common),
        **_mixture(file, common),
    }


def _ropes(file: Settings, common: Config) -> Config:
    """The global layers' proportional RoPE is saved as a divisor for each pair of channels."""
    divisors = file.header.metadata.get("rope_freqs.weight") or [1]
    turned = divisors.count(1)
    if any(divisor < _UNTURNED for divisor in divisors[turned:]):
        file.header.refuse("its rope_freqs.weight is not that of a proportional RoPE")
    proportional = {
        "rope_type": "proportional",
        "rope_theta": common["rope_theta"],
        "partial_rotary_factor": turned / len(divisors),
    }
    local = {"rope_theta": file.get("rope.freq_base_swa", 10_000)}
    ropes = {"full_attention": proportional, "sliding_attention": local}
    return {"rope_parameters": ropes, "rope_scaling": None, "rope_theta": None}


def _mixture(file: Settings, common: Config) -> Config:
    if "num_local_experts" not in common:
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": common["num_local_experts"],
        "top_k_experts": common["num_experts_per_tok"],
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "num_local_experts": None,
        "num_experts_per_tok": None,
    }


def _unused_kv(config: Config) -> Iterator[str]:
    """Published files have K and V even for the layers that attend to an earlier one's."""
    layers = config["num_hidden_layers"]
    for layer in range(max(0, layers - config["num_kv_shared_layers"]), layers):
        yield from (f"blk.{layer}.attn_{name}." for name in ("k", "v", "k_norm"))


_MODULES = DECODER | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_MODULES |= in_layers(
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "experts.{}.gate_proj": "ffn_gate_exps",
        "experts.{}.up_proj": "ffn_up_exps",
        "experts.{}.down_proj": "ffn_down_exps",
    }
)

GEMMA4 = Architecture(
    _config,
    _MODULES,
    alternative=fused_experts("experts"),
    unused=("v.", "a.", "mm."),  # the towers for pictures and sound
    unused_for=_unused_kv,
    varying=(_KV_HEADS, _MLP_SIZE),
)
