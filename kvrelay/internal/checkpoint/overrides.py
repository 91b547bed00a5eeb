"""--hf-overrides: changes to config.json, in whichever spelling either of them uses."""

import logging
from typing import Any

from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)

Config = dict[str, Any]

_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_BASE_KEYS = ("rope_theta", "partial_rotary_factor")  # beside rope_scaling, in rope_parameters
_LENGTH, _TRAINED_LENGTH = "max_position_embeddings", "original_max_position_embeddings"


def apply_overrides(config: Config, overrides: Config) -> Config:
    """Returns the changed config. Keys of a multimodal text_config may be at the top level."""
    config = dict(config)
    overrides = dict(overrides)
    if isinstance(text := config.get("text_config"), dict):
        outer = (config.keys() - text.keys()) | {"model_type", "quantization_config"}
        outer -= {*_ROPE_KEYS, *_BASE_KEYS, _LENGTH}
        inner = {key: overrides.pop(key) for key in list(overrides) if key not in outer}
        inner |= _object(overrides.pop("text_config", {}), "text_config")
        text = apply_overrides(text, inner)
        config["text_config"] = text
        # A copy at the top level must not contradict it.
        changed = {*inner, *(_ROPE_KEYS if inner.keys() & {*_ROPE_KEYS, *_BASE_KEYS} else ())}
        config |= {key: text.get(key) for key in (changed & config.keys()) - outer}
    if (scheme := overrides.get("quantization_config")) is not None:
        own = config.get("quantization_config")
        own = own if isinstance(own, dict) else {}
        overrides["quantization_config"] = own | _object(scheme, "quantization_config")
    rope = {key: overrides.pop(key) for key in (*_BASE_KEYS, *_ROPE_KEYS) if key in overrides}
    for key in overrides.keys() - config.keys() - {_LENGTH, _TRAINED_LENGTH, "max_seq_len"}:
        if overrides[key] is not None:
            log.warning("--hf-overrides sets %s, which config.json lacks. Check its spelling.", key)
    rescaled = _LENGTH in overrides and any(map(config.get, _ROPE_KEYS))
    return (_with_rope(config, rope) if rope or rescaled else config) | overrides


def _with_rope(config: Config, changes: Config) -> Config:
    """Applies changes to RoPE.

    A new scaling replaces the old one whole, and the base stays unless it is given too.
    """
    config = dict(config)
    spelling = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    own = _object(config.get(spelling) or {}, spelling)
    # Where kinds of layer differ, the ones that see the whole context are the ones to scale.
    kinds = dict(own) if "full_attention" in own else None
    old = _object(own.get("full_attention") or {}, "full_attention") if kinds else own
    old = old | _object(config.get("rope_scaling") or {}, "rope_scaling")

    new = old
    if given := [key for key in _ROPE_KEYS if key in changes]:
        new = _object(changes[given[0]] or {}, given[0])
        if "full_attention" in new or "sliding_attention" in new:
            if kinds is None:
                raise SetupError(
                    "--hf-overrides gives RoPE by kind of layer, and config.json does not. "
                    "Give one rope_scaling, which applies to the layers of full attention."
                )
            kinds |= {kind: _rebased(kinds.get(kind) or {}, new[kind]) for kind in new}
            new = kinds["full_attention"]
    rope = _rebased(old, new)
    rope |= {key: changes[key] for key in _BASE_KEYS if key in changes}
    if _type(rope) == "yarn" and (trained := old.get(_TRAINED_LENGTH, config.get(_LENGTH))):
        rope.setdefault(_TRAINED_LENGTH, trained)  # which a longer limit must not change

    if spelling == "rope_parameters":
        config.pop("rope_scaling", None)
        config |= {key: rope[key] for key in _BASE_KEYS if key in rope and key in config}
        rope["rope_type"] = _type(rope)
    else:
        config |= {key: rope.pop(key) for key in _BASE_KEYS if key in rope}
    config[spelling] = kinds | {"full_attention": rope} if kinds else rope or None
    return config


def _rebased(old: Config, new: Any) -> Config:
    return {key: old[key] for key in _BASE_KEYS if key in old} | _object(new, "a RoPE scaling")


def _type(rope: Config) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _object(value: Any, key: str) -> Config:
    if not isinstance(value, dict):
        raise SetupError(f"In config.json and --hf-overrides, {key} must be a JSON object.")
    return value
