"""SmolLM3, which is Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from engine.models.blocks import DecoderLayer
from engine.models.common import (
    causal_lm,
    layers_with_rope,
    read_attention,
    read_mlp,
    read_norm,
    read_windows,
    with_attention_bias,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


def smollm3(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    attention = with_attention_bias(file, read_attention(file))
    mlp = replace(read_mlp(file), bias=file.flag("mlp_bias"))
    has_rope = layers_with_rope(file)
    slides = file.flag("use_sliding_window")
    windows = read_windows(file, lambda layer: not has_rope[layer])
    layers = []
    for turns, window in zip(has_rope, windows, strict=True):
        own = attention if turns else replace(attention, rope=None)
        layers.append(DecoderLayer(with_window(file, own, window * slides), mlp, read_norm(file)))
    return causal_lm(file, layers)
