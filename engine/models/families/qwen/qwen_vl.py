"""The language models of Qwen2.5-VL and Qwen3-VL, which are Qwen2.5 and Qwen3 with M-RoPE.

In text, M-RoPE's three axes all have the token's position, so it is plain RoPE.
engine/models/vision/qwen/mrope.py has what a prefill node does for pictures.
"""

from typing import Any

from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.families.qwen.qwen import qwen2, qwen3, qwen3_moe
from engine.models.rope import rope_parameters


def qwen2_5_vl(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, max_window_layers=80)
    return qwen2(file, text_rope(file))


def qwen3_vl_text(file: ConfigFile) -> ModelConfig:
    file.defaults(rope_theta=5e5)
    return qwen3(file, text_rope(file))


def qwen3_vl_moe_text(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=16, rope_theta=5e5, norm_topk_prob=True)
    file.defaults(num_local_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    file.expect("norm_topk_prob", True)
    return qwen3_moe(file, text_rope(file))


def text_rope(file: ConfigFile) -> dict[str, Any]:
    """Returns the RoPE settings without those that share out its pairs between the axes."""
    rope = rope_parameters(file) | dict.fromkeys(("mrope_section", "mrope_interleaved"))
    if rope["rope_type"] == "mrope":  # what the first checkpoints call it
        rope["rope_type"] = "default"
    return rope
