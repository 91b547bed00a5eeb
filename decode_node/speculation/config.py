"""--speculative-config, with vLLM's keys."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self, get_args

from engine.settings import Quantization

_EXAMPLES = """'{"model": "DRAFT"}' or '{"method": "ngram"}'"""
_NGRAM = ("ngram", "[ngram]")  # older releases of vLLM took it as the name of a model
_LONGEST_LOOKUP = 64
_SHORTEST_DRAFT_CONTEXT = 64
_TEXT_KEYS = ("model", "revision", "quantization")  # the others are counts


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """What every method takes."""

    method: ClassVar[str]
    num_speculative_tokens: int = 7
    disable_by_batch_size: int | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Checks the keys that a user gave. Raises ValueError."""
        known = [field.name for field in fields(cls)]
        for key, value in given.items():
            if key not in known:
                expected = ", ".join(known)
                raise ValueError(f"{key} is unknown to {cls.method}: expected only {expected}")
            if key in _TEXT_KEYS:
                if not isinstance(value, str) or not value:
                    raise ValueError(f"expected {key} to be a name")
            elif type(value) is not int or value < 1:
                raise ValueError(f"expected {key} to be a whole number from 1")
        return cls(**given)

    def as_json(self) -> str:
        return json.dumps({"method": self.method} | asdict(self))


@dataclass(frozen=True, kw_only=True)
class NgramConfig(SpeculativeConfig):
    method = "ngram"
    prompt_lookup_max: int = 5
    prompt_lookup_min: int = 2

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Reads the keys. If only one lookup length is given, the other makes room for it."""
        config = super().of(given)
        most = given.get("prompt_lookup_max", max(cls.prompt_lookup_max, config.prompt_lookup_min))
        least = given.get("prompt_lookup_min", min(cls.prompt_lookup_min, most))
        if not least <= most <= _LONGEST_LOOKUP:
            raise ValueError(
                f"expected prompt_lookup_min <= prompt_lookup_max <= {_LONGEST_LOOKUP}"
            )
        return cls(**given | {"prompt_lookup_max": most, "prompt_lookup_min": least})


@dataclass(frozen=True, kw_only=True)
class DraftModelConfig(SpeculativeConfig):
    method = "draft_model"
    model: str = ""
    revision: str | None = None
    quantization: str = "auto"
    max_model_len: int = 2048  # the most of a stream's context that the draft model sees
    draft_tensor_parallel_size: int = 1

    def __post_init__(self) -> None:
        if not self.model:
            raise ValueError("expected a model for the method draft_model")
        choices = ("auto", "none", *get_args(Quantization))
        if self.quantization not in choices:
            raise ValueError(f"expected quantization to be one of {', '.join(choices)}")
        if self.max_model_len < _SHORTEST_DRAFT_CONTEXT:
            raise ValueError(f"expected max_model_len to be at least {_SHORTEST_DRAFT_CONTEXT}")
        if self.draft_tensor_parallel_size != 1:
            raise ValueError("expected draft_tensor_parallel_size to be 1: a draft is not split")


def read_speculative_config(text: str) -> NgramConfig | DraftModelConfig:
    """Reads the flag's value. Raises ValueError."""
    try:
        given = {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise ValueError(f"expected a JSON object, such as {_EXAMPLES}") from None
    if given.get("model") in _NGRAM:
        given.setdefault("method", given.pop("model"))
    if "method" not in given and "model" not in given:
        raise ValueError(f"expected a method or a model, as in {_EXAMPLES}")
    method = given.pop("method", DraftModelConfig.method)
    if method in _NGRAM:
        return NgramConfig.of(given)
    if method == DraftModelConfig.method:
        return DraftModelConfig.of(given)
    raise ValueError(f"the method {method} is not built: expected draft_model or ngram")


def draft_model_config(text: str | None) -> DraftModelConfig | None:
    """Reads the flag's value if it names a draft model."""
    config = read_speculative_config(text) if text else None
    return config if isinstance(config, DraftModelConfig) else None


def parse_speculative_config(text: str) -> str:
    """Checks the flag's value, and returns it with the defaults filled in."""
    return read_speculative_config(text).as_json()
