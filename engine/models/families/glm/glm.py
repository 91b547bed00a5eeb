"""GLM-4 turns neighbouring channels, in half of each head. The 0414 models add two norms."""

from dataclasses import replace

from engine.models.blocks import Attention, DecoderLayer, GatedMlp, RmsNorm, SandwichLayer
from engine.models.common import (
    causal_lm,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
    with_interleaved_rope,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


def glm(file: ConfigFile) -> ModelConfig:
    layer = DecoderLayer(*_blocks(file))
    return causal_lm(file, [layer] * layer_count(file))


def glm4(file: ConfigFile) -> ModelConfig:
    layer = SandwichLayer(
        *_blocks(file),
        attention_norms=("input_layernorm", "post_self_attn_layernorm"),
        mlp_norms=("post_attention_layernorm", "post_mlp_layernorm"),
    )
    return replace(causal_lm(file, [layer] * layer_count(file)), overflows_float16=True)


def _blocks(file: ConfigFile) -> tuple[Attention, GatedMlp, RmsNorm]:
    file.defaults(
        num_key_value_heads=2, head_dim=128, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
    )
    attention = read_attention(file, partial_rotary=True)
    attention = replace(
        with_interleaved_rope(attention), qkv_bias=file.flag("attention_bias", True)
    )
    return attention, replace(read_mlp(file), fused=True), read_norm(file)
