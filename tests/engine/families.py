"""Small configs that between them use every family, RoPE scaling and setting."""

from engine.models.common import FULL, SLIDING

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
LINEAR = {"rope_type": "linear", "factor": 3.0}
GRANITE = {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
}
GEMMA = {"sliding_window": 50, "query_pre_attn_scalar": 100}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 70}
# The chunk, and the period after which queries grow, both end among the decoded tokens.
LLAMA4 = {"attention_chunk_size": 148, "floor_scale": 89, "attn_scale": 0.5, "head_dim": 32}
LLAMA4 |= {"num_local_experts": 4, "intermediate_size_mlp": 96, "no_rope_layer_interval": 2}
GEMMA4 = {"sliding_window": 50, "layer_types": [SLIDING, FULL] * 2, "num_hidden_layers": 4}
GEMMA4 |= {"head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 4.0}
QWEN3_5 = {
    "head_dim": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", FULL, "linear_attention", FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
}
QWEN3_5_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 40,
}
MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
GRANITE_HYBRID = GRANITE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "shared_intermediate_size": 80,
}


def rope(scaling=(), theta=500.0, **more):
    return {"rope_parameters": {"rope_theta": theta, **dict(scaling), **more}}


def longrope(pairs, original, **more):
    short, long = ([1 + step * i for i in range(pairs)] for step in (0.02, 0.5))
    scaling = rope(rope_type="longrope", short_factor=short, long_factor=long, **more)
    return scaling | {ORIGINAL: original}


# By name: the model_type, and what its config has beyond tests.support.models.checkpoints.TINY.
CASES = {
    "llama_sharded": ("llama", {"shard_size": "60KB"}),
    "llama_tied_with_biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama_ungrouped": ("llama", {"head_dim": 48, "num_key_value_heads": 4}),
    "llama3_rope": ("llama", {"head_dim": 64} | rope(LLAMA3 | {ORIGINAL: 64})),
    "linear_rope": ("llama", rope(LINEAR)),
    "yarn_with_every_option": (
        "llama",
        rope(YARN, beta_fast=8, beta_slow=2, mscale=2.0, mscale_all_dim=0.5, truncate=False),
    ),
    "mistral": ("mistral", {"head_dim": 128, "sliding_window": 100}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 33}),
    "qwen2_yarn": ("qwen2", rope(YARN)),
    "qwen2_late_windows": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128} | rope(YARN, attention_factor=1.3)),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
        | {"head_dim": 64, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "qwen3_moe_unnormalised": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
        | {"decoder_sparse_step": 2, "attention_bias": True}
        | QWEN_WINDOW,
    ),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5": (
        "qwen3_5",
        QWEN3_5
        | {"layer_types": None, "linear_num_value_heads": 2, "tie_word_embeddings": True}
        | rope(MROPE, partial_rotary_factor=0.25),
    ),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        QWEN3_5 | QWEN3_5_EXPERTS | {"attention_bias": True, "linear_conv_kernel_dim": 2},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5 | QWEN3_5_EXPERTS | rope(MROPE | YARN)),
    "qwen3_next": ("qwen3_next", QWEN3_5 | QWEN3_5_EXPERTS | {"mlp_only_layers": [2]}),
    "granite_hybrid": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"position_embedding_type": "nope", "num_local_experts": 5},
    ),
    "granite_hybrid_dense": (
        "granitemoehybrid",
        GRANITE_HYBRID
        | {"position_embedding_type": "rope", "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "granite": ("granite", GRANITE | {"tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "phi3": ("phi3", {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 47}),
    "phi4_mini_long_factors": ("phi3", longrope(6, 128, partial_rotary_factor=0.75)),
    "phi3_short_factors": ("phi3", longrope(8, 512) | {"max_seq_len": 512}),
    "glm": ("glm", {"head_dim": 128}),
    "glm4": ("glm4", {"head_dim": 80, "attention_bias": False} | rope(YARN)),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "smollm3": ("smollm3", QWEN_WINDOW | {"no_rope_layers": [1, 0, 1]}),
    "ministral3": ("ministral3", {"head_dim": 32} | rope(YARN, llama_4_scaling_beta=0.5)),
    "mistral3": ("mistral3", {"text_model_type": "mistral", "sliding_window": None}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "intermediate_size": 64}),
    "llama4_text": (
        "llama4_text",
        LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2},
    ),
    "llama4": ("llama4", LLAMA4 | {"intermediate_size": 32} | rope(LLAMA3 | {ORIGINAL: 64})),
    "gemma4_text": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 301},
    ),
    "gemma4": (
        "gemma4",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 40, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_key_value_heads": 4, "num_global_key_value_heads": 1},
    ),
    "gemma4_unified_text": ("gemma4_unified_text", GEMMA4 | {"attention_bias": True}),
    "gemma4_unified": ("gemma4_unified", GEMMA4 | {"head_dim": 256, "global_head_dim": 512}),
    "gemma3_text": ("gemma3_text", GEMMA | {"head_dim": 256, "sliding_window_pattern": 2}),
    "gemma3": (
        "gemma3",
        GEMMA
        | {"head_dim": 64, "layer_types": [FULL, SLIDING, SLIDING]}
        | {"rope_parameters": {FULL: LINEAR | {"rope_theta": 3e4}, SLIDING: {"rope_theta": 90.0}}},
    ),
}
