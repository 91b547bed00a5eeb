"""GLM-4 turns neighbouring channels, in half of each head. The 0414 models add two norms."""

from dataclasses import replace

from engine.models.common import plain_decoder
from engine.models.config import ModelConfig, Norms
from engine.models.config_file import ConfigFile


def glm(file: ConfigFile) -> ModelConfig:
    file.defaults(
        num_key_value_heads=2, head_dim=128, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
    )
    c, bias = plain_decoder(file, partial_rotary=True), file.flag("attention_bias", True)
    return replace(c, qkv_bias=bias, rope_interleaved=True, fused_gate_up=True)


def glm4(file: ConfigFile) -> ModelConfig:
    return replace(
        glm(file),
        overflows_float16=True,
        attention_norms=Norms("input_layernorm", "post_self_attn_layernorm"),
        mlp_norms=Norms("post_attention_layernorm", "post_mlp_layernorm"),
    )
