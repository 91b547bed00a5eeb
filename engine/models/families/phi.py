"""Phi-3, Phi-3.5, Phi-4 and Phi-4-multimodal, which store their projections fused."""

from dataclasses import replace

from engine.models.blocks import Attention, DecoderLayer
from engine.models.common import (
    causal_lm,
    read_attention,
    read_mlp,
    read_norm,
    read_windows,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.rope import rope_parameters


class Phi3Attention(Attention):
    def qkv_modules(self, q_size: int, kv_size: int) -> dict[str, int]:
        return {"qkv_proj": q_size + 2 * kv_size}


def phi3(file: ConfigFile) -> ModelConfig:
    file.defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    rope = rope_parameters(file)
    if rope["rope_type"] in ("su", "yarn"):  # what the first checkpoints called it
        rope["rope_type"] = "longrope"
    attention = Phi3Attention(**vars(read_attention(file, rope=rope, partial_rotary=True)))
    mlp = replace(read_mlp(file), fused=True)
    layers = [
        DecoderLayer(with_window(file, attention, window), mlp, read_norm(file))
        for window in read_windows(file)
    ]
    return causal_lm(file, layers)


def phi4_multimodal(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=8)
    return phi3(file)
