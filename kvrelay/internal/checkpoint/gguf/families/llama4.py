"""Llama 4. A file has no key for its chunks or its queries' growth, so those are the defaults."""

from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Config, Settings, in_layers
from kvrelay.internal.checkpoint.gguf.names import (
    DECODER,
    fused_experts,
    rope_pattern,
    shared_expert,
)

_MAVERICK_EXPERTS = 128


def _config(file: Settings, common: Config) -> Config:
    config = {
        "model_type": "llama4_text",
        "attention_bias": file.has_tensor("blk.0.attn_q.bias"),
        "intermediate_size": file.size("expert_feed_forward_length"),
        "intermediate_size_mlp": common["intermediate_size"],
        "interleave_moe_layer_step": file.count("interleave_moe_layer_step"),
        "no_rope_layers": rope_pattern(file),
        # The norm has no weights, so nothing shows it. llama.cpp also knows Maverick by this count.
        "use_qk_norm": file.size("expert_count") != _MAVERICK_EXPERTS,
    }
    has_chunks = file.get("attention.sliding_window") != 0
    return config if has_chunks else config | {"attention_chunk_size": 0}


# Its RoPE turns neighbours already, so Q and K are not reordered.
_MODULES = DECODER | shared_expert("feed_forward.shared_expert")
_MODULES |= in_layers(
    {
        "feed_forward.router": "ffn_gate_inp",
        **{f"feed_forward.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
        **{f"feed_forward.experts.{{}}.{n}_proj": f"ffn_{n}_exps" for n in ("gate", "up", "down")},
    }
)

LLAMA4 = Architecture(
    _config,
    _MODULES,
    alternative=fused_experts("feed_forward.experts", "intermediate_size"),
    unused=("v.", "mm."),
)
