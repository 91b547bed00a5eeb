"""All that a server's flags, variables and config file say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

S = TypeVar("S")


@dataclass(frozen=True)
class Configuration(Generic[S]):
    shared: S  # without any entry of `models:`
    models: Sequence[Mapping[str, S]]  # each one's settings, by the roles that the command runs
    warnings: Sequence[str]
    read_again: Callable[[], "Configuration[S]"]  # logs the warnings, or raises SetupError
