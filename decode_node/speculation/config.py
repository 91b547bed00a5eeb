"""--speculative-config, with vLLM's keys."""

import json
from dataclasses import asdict, dataclass, fields

_EXAMPLE = """'{"method": "ngram", "num_speculative_tokens": 7}'"""
_NGRAM = ("ngram", "[ngram]")  # older releases of vLLM took it as the name of a model
_LONGEST_LOOKUP = 64


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    num_speculative_tokens: int = 7
    prompt_lookup_max: int = 5
    prompt_lookup_min: int = 2
    disable_by_batch_size: int | None = None

    @classmethod
    def parse(cls, text: str) -> "SpeculativeConfig":
        try:
            given = {key: value for key, value in json.loads(text).items() if value is not None}
        except (ValueError, AttributeError, RecursionError):
            raise ValueError(f"expected a JSON object, such as {_EXAMPLE}") from None
        named = {key: given.pop(key) for key in ("method", "model") if key in given}
        for key, name in named.items():
            if name not in _NGRAM:
                raise ValueError(f"the {key} {name} is not built: expected the method ngram alone")
        if not named:
            raise ValueError(f"expected a method, as in {_EXAMPLE}")
        known = [field.name for field in fields(cls)]
        for key, value in given.items():
            if key not in known:
                raise ValueError(f"{key} is unknown: expected only method, {', '.join(known)}")
            if type(value) is not int or value < 1:
                raise ValueError(f"expected {key} to be a whole number from 1")

        least = given.get("prompt_lookup_min", 1)
        most = given.setdefault("prompt_lookup_max", max(cls.prompt_lookup_max, least))
        least = given.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, most))
        if not least <= most <= _LONGEST_LOOKUP:
            raise ValueError(
                f"expected prompt_lookup_min <= prompt_lookup_max <= {_LONGEST_LOOKUP}"
            )
        return cls(**given)


def parse_speculative_config(text: str) -> str:
    """Checks the flag's value, and returns it with the defaults filled in."""
    return json.dumps({"method": "ngram"} | asdict(SpeculativeConfig.parse(text)))
