"""What a router is told to serve, and what it tells `kvrelay serve` of the demand.

`serve` imports this too, so it needs nothing but the settings.
"""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from kvrelay.internal.checkpoint.stamp import files_stamp
from kvrelay.internal.errors import SetupError
from kvrelay.internal.settings import CommonSettings
from router.settings import SHARED_BY_MODELS, RouterSettings

ModelState = Literal["ready", "down", "starting", "loading", "unloaded", "unloading", "failed"]
IN_SERVICE = ("ready", "loading", "unloaded", "unloading")  # it answers, at once or after a load


@dataclass(frozen=True)
class Listing:
    """One model of a lineup. A router reads a model's files once for each `key`."""

    key: str
    settings: RouterSettings
    replaced: bool = False  # it answers only until a successor with its name is ready
    hold: ModelState | None = None  # why `serve` keeps new requests from its nodes
    failure: str = ""  # why `serve` cannot load it

    @classmethod
    def of(cls, settings: RouterSettings) -> Self:
        return cls(version_key(settings), settings)


@dataclass(frozen=True)
class Lineup:
    settings: RouterSettings  # those that the models share
    listings: tuple[Listing, ...]
    number: int = 0  # `serve` counts them, to know which one a report follows


@dataclass(frozen=True)
class Usage:
    """The demand for one model. Times are of time.monotonic(), which a host's processes share."""

    open_requests: int = 0
    waiting_since: float | None = None  # the arrival of the oldest request that waits for a load
    last_used: float = 0.0
    ready: frozenset[str] = frozenset()  # the addresses of its nodes
    refusals: Mapping[str, str] = field(default_factory=dict)  # by address


@dataclass(frozen=True)
class UsageReport:
    number: int = -1  # of the last lineup that the router has read
    error: str = ""  # why it could not take that lineup
    usage: Mapping[str, Usage] = field(default_factory=dict)  # by key, until a model has drained


def version_key(*roles: CommonSettings) -> str:
    """Returns a digest that changes with a model's flags, and with its files if they are local.

    The addresses of its nodes are left out, since those can change without a swap.
    """
    left_out = SHARED_BY_MODELS | {"prefill", "decode"}
    flags = [
        (each.name, getattr(settings, each.name))
        for settings in roles
        for each in dataclasses.fields(settings)
        if each.name not in left_out
    ]
    paths = [str(value) for name, value in flags if value and name in ("model", "chat_template")]
    paths += [each.partition("=")[2] for settings in roles for each in settings.lora_modules]
    stamps = [files_stamp(path) for path in dict.fromkeys(paths)]
    return hashlib.sha256(ascii((flags, stamps)).encode()).hexdigest()[:16]


def check_distinct(names_by_model: Iterable[Iterable[str]]) -> None:
    """Raises SetupError if two models have a name in common."""
    counts = Counter(name for names in names_by_model for name in set(names))
    for name, count in counts.items():
        if count > 1:
            raise SetupError(
                f"{count} models are named {name!r}. Give each its own served-model-name, "
                "in its entry under `models:` in a --config file."
            )
