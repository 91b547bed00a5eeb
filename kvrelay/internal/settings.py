"""Settings are frozen dataclasses. The launcher makes a flag and a variable of each field."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Flag:
    """How a field shows on the command line."""

    help: str
    minimum: int | None = None
    maximum: int | None = None
    # Reads the typed text, or raises ValueError. It must take back str() of its own result.
    parse: Callable[[str], Any] | None = None
    hidden: bool = False  # set by `serve` for its children


def flag(default: T, help: str, **details: Any) -> T:
    return dataclasses.field(default=default, metadata={"flag": Flag(help, **details)})


_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def parse_size(text: str) -> int:
    """A positive count, spelled as in vLLM: 32k is 32,000 and 32K is 32,768. 4GiB and 4GB work."""
    text = text.strip()
    if text.endswith("iB"):
        text = text[:-2].upper()
    elif text.endswith("B"):
        text = text[:-1].lower()
    number = text.rstrip("".join(_UNITS))
    try:
        size = int(float(number) * _UNITS[text[len(number) :]])
    except (ValueError, KeyError, OverflowError):
        size = 0
    if size < 1:
        raise ValueError("expected a positive number, such as 8192, 32k or 4GiB")
    return size


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """What every role takes."""

    model: str  # a Hugging Face id or a folder: the commands' one positional argument
    host: str = flag("127.0.0.1", "Address to listen on.")
    revision: str | None = flag(None, "Branch, tag or commit of a Hugging Face model.")
    max_model_len: int | None = flag(
        None,
        "Longest prompt plus output, in tokens. Default: the model's limit, shrunk to fit memory.",
        parse=parse_size,
    )
