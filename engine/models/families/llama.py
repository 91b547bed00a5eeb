"""Llama 2 and 3.x, and the models that share their layout, such as SmolLM2."""

from dataclasses import replace

from engine.models.common import plain_decoder, with_attention_bias
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


def llama(file: ConfigFile) -> ModelConfig:
    c = with_attention_bias(file, plain_decoder(file))
    return replace(c, mlp_bias=file.flag("mlp_bias"))
