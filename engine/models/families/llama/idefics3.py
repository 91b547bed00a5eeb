"""The language model of Idefics3 and SmolVLM, which is a Llama under other names."""

from dataclasses import replace

from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.decoder import LM_HEAD
from engine.models.families.llama.llama import llama

_TRUNK = "model.text_model"


def idefics3(file: ConfigFile) -> ModelConfig:
    if file.get("text_model_type", "llama") != "llama":
        file.lacks("text_config.model_type", "llama")
    model = llama(file)
    embeddings = f"{_TRUNK}.embed_tokens"
    head = LM_HEAD if model.decoder.head == LM_HEAD else embeddings
    return model.with_decoder(
        replace(model.decoder, trunk=_TRUNK, embeddings=embeddings, head=head)
    )
