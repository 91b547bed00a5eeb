"""Phi-3, Phi-3.5 and Phi-4, which store their projections fused."""

from dataclasses import replace

from engine.models.common import plain_decoder, with_windows
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.rope import rope_parameters


def phi3(file: ConfigFile) -> ModelConfig:
    file.defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    rope = rope_parameters(file)
    if rope["rope_type"] in ("su", "yarn"):  # what the first checkpoints called it
        rope["rope_type"] = "longrope"
    c = with_windows(file, plain_decoder(file, rope=rope, partial_rotary=True))
    return replace(c, fused_qkv=True, fused_gate_up=True)
