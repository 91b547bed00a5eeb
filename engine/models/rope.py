"""Rotary position embeddings: their two spellings in config.json, and their scalings."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.models.config_file import ConfigFile
from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)

_ORIGINAL = "original_max_position_embeddings"
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
_WITHOUT_A_KEY = "give --hf-overrides the whole rope_scaling, without that key"
_KNOWN_KEYS = {
    *(*_UNSCALED_KEYS, "rope_type", "type", "factor", "attention_factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attn_factor", "truncate", "finetuned"),
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of channels that turns
    magnitude: float = 1.0
    interleaved: bool = False  # whether a pair is two neighbours, and not one from each half


def rope_parameters(file: ConfigFile, newer: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the RoPE settings in the newer spelling, which is one object, rope_parameters.

    The older has the base at the top level, and the rest in rope_scaling. --hf-overrides can mix
    the two. Then rope_scaling replaces the scaling, and the base is kept.
    """
    newer = file.section("rope_parameters") if newer is None else newer
    scaling = file.section("rope_scaling") or newer
    unscaled = {key: newer.get(key, file.get(key)) for key in _UNSCALED_KEYS}
    rope = unscaled | {key: value for key, value in scaling.items() if value is not None}
    rope["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
    return rope | {_ORIGINAL: file.get(_ORIGINAL, rope.get(_ORIGINAL))}


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Tensor  # in float32, as the models were trained
    theta: float
    original: int  # the context that the model was trained on before it was stretched
    positions: int  # max_position_embeddings
    context_limit: int


def make_rope(
    file: ConfigFile, parameters: dict[str, Any], head_dim: int, *, partial: bool
) -> Rope:
    """Computes the frequencies. `partial` is whether the family may turn only part of a head."""
    positions = file.size("max_position_embeddings")
    context_limit = file.size("context_limit")
    rope = ConfigFile(parameters, "The RoPE section of config.json", _WITHOUT_A_KEY)
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in _SCALINGS:
        raise SetupError(
            f"RoPE scaling {kind!r} is not supported. These are: {', '.join(_SCALINGS)}. "
            "--hf-overrides can set another rope_scaling."
        )
    for key in sorted(parameters.keys() - _KNOWN_KEYS):
        rope.expect(key, None)
    is_proportional = kind == "proportional"  # its pairs span the head, but only some turn
    if not partial and not is_proportional:
        ConfigFile(parameters).expect("partial_rotary_factor", 1)  # which overrides reach directly
    dim = head_dim if is_proportional else int(head_dim * rope.number("partial_rotary_factor", 1))
    if dim % 2 or not 0 < dim <= head_dim:
        raise SetupError(
            f"RoPE cannot turn {dim} of a head's {head_dim} channels. "
            "Check head_dim and partial_rotary_factor in config.json."
        )
    theta = rope.number("rope_theta", 10_000)
    if theta <= 1:
        rope.lacks("rope_theta", "a number above 1")
    base = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    original = rope.size(_ORIGINAL, positions)
    scaled, magnitude = _SCALINGS[kind](
        rope, _Unscaled(base, theta, original, positions, context_limit)
    )
    return Rope(tuple(scaled.tolist()), magnitude)


def _default(rope: ConfigFile, base: _Unscaled) -> tuple[Tensor, float]:
    if rope.get("factor", 1) != 1:
        rope.lacks("rope_type", "the name of the scaling that its factor is for")
    return base.frequencies, 1.0


def _linear(rope: ConfigFile, base: _Unscaled) -> tuple[Tensor, float]:
    return base.frequencies / rope.number("factor"), 1.0


def _proportional(rope: ConfigFile, base: _Unscaled) -> tuple[Tensor, float]:
    """Turns only the fastest pairs."""
    pairs = len(base.frequencies)
    turns = torch.arange(pairs) < int(pairs * rope.number("partial_rotary_factor", 1))
    return base.frequencies * turns / rope.number("factor", 1), 1.0


def _llama3(rope: ConfigFile, base: _Unscaled) -> tuple[Tensor, float]:
    """Slows the channels that turn only a few times over the original context."""
    turns = base.original * base.frequencies / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(base.frequencies / rope.number("factor"), base.frequencies, kept), 1.0


def _yarn(rope: ConfigFile, base: _Unscaled) -> tuple[Tensor, float]:
    """Slows channels as llama3 does, on a ramp over their numbers, and sharpens attention."""
    pairs = len(base.frequencies)
    factor = rope.number("factor", base.positions / base.original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(base.original / (2 * math.pi * times), base.theta)

    first = pair_that_turns(rope.number("beta_fast", 32))
    last = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = rope.number("mscale"), rope.number("mscale_all_dim")
        magnitude = (1 + growth * above) / (1 + growth * below)
    # transformers ignores this one. DeepSeek-R1-0528-Qwen3 cancels the sharpening with it.
    magnitude *= rope.number("attn_factor", 1)
    # Rounded as in transformers, since positions multiply even the last bit of a frequency.
    kept = 1 - slowed
    scaled = base.frequencies / factor * (1 - kept) + base.frequencies * kept
    return scaled, rope.number("attention_factor", magnitude)


def _longrope(rope: ConfigFile, base: _Unscaled) -> tuple[Tensor, float]:
    """Slows each pair by its own factor, which is one for short contexts or one for long.

    The context limit picks between them, not a sequence's length: cached keys cannot be turned
    again, and every node must agree.
    """
    short, long = (rope.numbers(f"{n}_factor", len(base.frequencies)) for n in ("short", "long"))
    factors = long if base.context_limit > base.original else short
    if factors != short:
        log.warning(
            "LongRoPE uses its long factors on every sequence. If none will be longer than %d "
            """tokens, --hf-overrides '{"max_seq_len": %d}' gives the model's own results.""",
            base.original,
            base.original,
        )
    stretch = max(1, rope.number("factor", base.positions / base.original))
    magnitude = math.sqrt(1 + math.log(stretch, max(base.original, 2)))
    return base.frequencies / torch.tensor(factors), rope.number("attention_factor", magnitude)


_SCALINGS: dict[str, Callable[[ConfigFile, _Unscaled], tuple[Tensor, float]]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
