"""The table of architectures. Each is a function that records its ops and returns the logits."""

from collections.abc import Callable
from typing import Any

from engine.config import ModelConfig
from engine.models.llama import llama
from engine.ops.program import Program, Value
from engine.ops.recorder import Ops
from kvrelay.internal.errors import SetupError

ARCHITECTURES: dict[str, Callable[[Ops, ModelConfig], Value]] = {"llama": llama}


def record_model(raw_config: dict[str, Any]) -> tuple[ModelConfig, Program]:
    """Takes the content of config.json."""
    model_type = raw_config.get("model_type")
    if model_type not in ARCHITECTURES:
        raise SetupError(
            f"The architecture {model_type!r} is not supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    config = ModelConfig.parse(raw_config)
    ops = Ops(config.layers, config.kv_heads, config.head_dim)
    logits = ARCHITECTURES[model_type](ops, config)
    ops.sample(logits)
    return config, ops.finish(logits)
