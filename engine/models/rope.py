"""The frequencies of rotary position embeddings."""

import math
from typing import Any

import torch

from kvrelay.internal.errors import SetupError


def rope_frequencies(rope: dict[str, Any], dim: int) -> list[float]:
    """Radians per position, [dim / 2]. In float32, as the models were trained."""
    base = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    try:
        match rope["rope_type"]:
            case "default":
                scaled = base
            case "linear":
                scaled = base / rope["factor"]
            case "llama3":
                scaled = _llama3(base, rope)
            case other:
                raise SetupError(f"RoPE scaling {other!r} is not supported, only linear or llama3.")
    except KeyError as error:
        raise SetupError(f"The RoPE scaling in config.json lacks {error}.") from None
    return list(scaled.tolist())


def _llama3(base: torch.Tensor, rope: dict[str, Any]) -> torch.Tensor:
    """Slows the channels that turn only a few times over the original context."""
    turns = rope["original_max_position_embeddings"] * base / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(base / rope["factor"], base, ((turns - low) / (high - low)).clamp(0, 1))
