"""Llama 2 and 3.x, and the models that share their layout, such as SmolLM2."""

from dataclasses import replace

from engine.models.blocks import DecoderLayer
from engine.models.common import (
    causal_lm,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
    with_attention_bias,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


def llama(file: ConfigFile) -> ModelConfig:
    attention = with_attention_bias(file, read_attention(file))
    mlp = replace(read_mlp(file), bias=file.flag("mlp_bias"))
    return causal_lm(file, [DecoderLayer(attention, mlp, read_norm(file))] * layer_count(file))
