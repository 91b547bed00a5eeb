"""The table of llama.cpp's architectures: for each, the family's config.json and tensor names."""

from kvrelay.internal.checkpoint.gguf import bert
from kvrelay.internal.checkpoint.gguf.architecture import (
    Architecture,
    Config,
    Settings,
    in_layers,
)
from kvrelay.internal.checkpoint.gguf.families import (
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama4,
    mistral3,
    qwen3_5,
)
from kvrelay.internal.checkpoint.gguf.names import (
    DECODER,
    PERMUTED,
    biases,
    less_one,
    rope_pattern,
)


# Mistral and Mixtral are saved as Llama, and without their windows.
def _llama(file: Settings, common: Config) -> Config:
    return {"model_type": "mixtral" if "num_local_experts" in common else "llama"} | biases(file)


_LLAMA = PERMUTED | in_layers(
    {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.{}.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.{}.w3": "ffn_up_exps",
        "block_sparse_moe.experts.{}.w2": "ffn_down_exps",
    }
)


def _smollm3(file: Settings, common: Config) -> Config:
    return {"model_type": "smollm3", "no_rope_layers": rope_pattern(file)} | biases(file)


def _qwen2(file: Settings, common: Config) -> Config:
    return {"model_type": "qwen2"}


def _qwen3(file: Settings, common: Config) -> Config:
    return {"model_type": "qwen3"} | biases(file)


def _qwen3_moe(file: Settings, common: Config) -> Config:
    return biases(file) | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "norm_topk_prob": True,  # the file does not say, and llama.cpp assumes it
    }


def _phi3(file: Settings, common: Config) -> Config:
    positions = common["max_position_embeddings"]
    trained = file.count("rope.scaling.original_context_length", positions)
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": trained,
        "sliding_window": file.count("attention.sliding_window", 0) or None,
    }


_PHI3 = DECODER | in_layers({"self_attn.qkv_proj": "attn_qkv"})


def _glm4(file: Settings, common: Config) -> Config:
    return {"model_type": "glm4"} | biases(file)


_GLM4 = DECODER | in_layers(
    {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
)


def _chatglm(file: Settings, common: Config) -> Config:
    return {"model_type": "glm", "attention_bias": file.has_tensor("blk.0.attn_q.bias")}


def _gemma3(file: Settings, common: Config) -> Config:
    window = file.count("attention.sliding_window", 0)
    # The file does not give attention's scale. Only the 27B's is not that of its heads' size.
    is_27b = common["num_hidden_layers"] == 62
    scalar = (
        common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    )
    config = {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or common["max_position_embeddings"],
        "rope_local_base_freq": file.get("rope.freq_base_swa"),
    }
    pattern = file.get("attention.sliding_window_pattern", 6) if window else 1
    if not isinstance(pattern, list):
        return config | {"sliding_window_pattern": pattern}
    kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return config | {"layer_types": kinds}


_GEMMA3 = DECODER | {"model.norm": less_one("output_norm")}
_GEMMA3 |= in_layers(
    {
        "input_layernorm": less_one("attn_norm"),
        "self_attn.q_norm": less_one("attn_q_norm"),
        "self_attn.k_norm": less_one("attn_k_norm"),
        "post_attention_layernorm": less_one("post_attention_norm"),
        "pre_feedforward_layernorm": less_one("ffn_norm"),
        "post_feedforward_layernorm": less_one("post_ffw_norm"),
    }
)

ARCHITECTURES = {
    "llama": Architecture(_llama, _LLAMA),
    "llama4": llama4.LLAMA4,
    "smollm3": Architecture(_smollm3, PERMUTED),
    "mistral3": mistral3.MISTRAL3,
    "gpt-oss": gpt_oss.GPT_OSS,
    "gemma4": gemma4.GEMMA4,
    "glm4moe": glm4_moe.GLM4_MOE,
    "qwen2": Architecture(_qwen2, DECODER),
    "qwen3": Architecture(_qwen3, DECODER),
    "qwen3moe": Architecture(_qwen3_moe, DECODER),
    "qwen35": qwen3_5.QWEN3_5,
    "qwen35moe": qwen3_5.QWEN3_5,
    "qwen3next": qwen3_5.QWEN3_NEXT,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE,
    "granitehybrid": granite.HYBRID,
    "phi3": Architecture(_phi3, _PHI3),
    "chatglm": Architecture(_chatglm, DECODER),
    "glm4": Architecture(_glm4, _GLM4),
    "gemma3": Architecture(_gemma3, _GEMMA3, unused=("v.", "mm.")),  # Ollama's have the tower
    "bert": bert.BERT,
}
