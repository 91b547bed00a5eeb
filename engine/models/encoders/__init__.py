"""Models that embed or score. Each has one program, `encode`, with a row out for each input."""

from collections.abc import Callable
from typing import Any

from engine.models import read_language_model
from engine.models.config import ENCODE, ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.encoders import bert, modernbert
from engine.models.encoders.encoder import Encoder
from engine.models.encoders.pooled_decoder import PooledDecoder
from kvrelay.internal.checkpoint.task import EncoderSpec

# Those of BERT's kind. Any language model can be pooled too.
ARCHITECTURES: dict[str, Callable[[ConfigFile, EncoderSpec], Encoder]] = {
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "mpnet": bert.mpnet,
    "modernbert": modernbert.modernbert,
}


def read_encoder_config(raw: dict[str, Any], spec: EncoderSpec) -> ModelConfig:
    """Reads the content of config.json, or raises SetupError if it cannot be served."""
    network: Encoder
    if spec.causal:
        language_model = read_language_model(raw)
        network = PooledDecoder(language_model.decoder, spec, language_model.max_positions)
    else:
        file = ConfigFile(raw)
        network = ARCHITECTURES[raw["model_type"]](file, spec)
        file.expect("is_decoder", False)
        file.refuse_unread(is_causal=False)
    return ModelConfig(
        networks={ENCODE: network},
        max_positions=min(network.max_positions, spec.max_tokens or network.max_positions),
        saved_dtype=raw.get("dtype") or raw.get("torch_dtype"),
    )
