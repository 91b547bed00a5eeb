"""Ministral 3, whose queries grow with their position, and the multimodal Mistral 3 checkpoints."""

from dataclasses import dataclass

from engine.graph.program import Value
from engine.models.blocks import Attention, DecoderLayer, Scope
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
from engine.models.families.mistral.mistral import mistral
from engine.models.rope import rope_parameters

_ORIGINAL = "original_max_position_embeddings"
_GROWTH = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 16,
    "mscale": 1,
    "mscale_all_dim": 1,
    _ORIGINAL: 16_384,
    _GROWTH: 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Ministral3Attention(Attention):
    growth: float
    period: int  # the context before it was stretched

    def attend(self, scope: Scope, queries: Value) -> Value:
        if self.growth:
            queries = scope.ops.scale_by_position(queries, self.growth, self.period)
        return super().attend(scope, queries)


def ministral3(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    file.defaults(rope_theta=1e6, rope_parameters=_DEFAULT_ROPE)
    rope = rope_parameters(file)
    own = ConfigFile(dict(rope), "The RoPE section of config.json")
    rope.pop(_GROWTH, None)
    rope.pop("max_position_embeddings", None)  # a copy of the model's
    attention = Ministral3Attention(
        **vars(read_attention(file, rope=rope)),
        growth=own.number(_GROWTH) if own.get(_GROWTH) else 0,
        period=own.size(_ORIGINAL, file.size("max_position_embeddings")),
    )
    layers = [
        DecoderLayer(with_window(file, attention, window), read_mlp(file), read_norm(file))
        for window in read_windows(file)
    ]
    return causal_lm(file, layers)


def mistral3_text(file: ConfigFile) -> ModelConfig:
    """Reads the language model: Mistral in Mistral Small 3, and Ministral 3 in later models."""
    file.defaults(tie_word_embeddings=True)
    family = file.get("text_model_type", "mistral")
    if family not in ("mistral", "ministral3"):
        file.lacks(
            "text_config.model_type", f"mistral or ministral3, since {family} is not supported"
        )
    return mistral(file) if family == "mistral" else ministral3(file)
