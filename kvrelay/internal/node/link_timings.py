"""What a node has measured of its links from prefill nodes."""

import math
from typing import NamedTuple

from kvrelay.v1.node_pb2 import DecodeLoad, PrefillLoad

_GUESSED_LINK_BYTES_PER_SECOND = 1e9
_LINK_MEMORY_SECONDS = 2.0  # of transfer, over which a measurement fades
_LEAST_LINK_SECONDS = 0.01  # less says more about the scheduler than about the link
# A link that looks slow gets no transfer to prove otherwise, so while it is unused that fades.
_LINK_FADE_SECONDS = 300
_MOST_LINKS = 1024


class _Link(NamedTuple):
    seconds: float
    tokens: float
    at: float


class LinkTimings:
    def __init__(self, token_bytes: int, *, fades: bool = True) -> None:
        """`token_bytes` is a token's KV in every layer.

        Links that are timed anew now and then need not fade.
        """
        self._fades = fades
        self._guess = token_bytes / _GUESSED_LINK_BYTES_PER_SECOND
        self._links: dict[str, _Link] = {}  # the latest used last

    def note(self, address: str, seconds: float, tokens: float, now: float) -> None:
        """Takes in the time of some KV from `address`, which nothing but the link slowed."""
        old = self._links.pop(address, _Link(0, 0, now))
        if old.seconds >= _LEAST_LINK_SECONDS:  # one hiccup must not pass for a slow link
            seconds = min(seconds, 10 * tokens * old.seconds / old.tokens)
        kept = math.exp(-seconds / _LINK_MEMORY_SECONDS - (now - old.at) / _LINK_FADE_SECONDS)
        self._links[address] = _Link(old.seconds * kept + seconds, old.tokens * kept + tokens, now)
        if len(self._links) > _MOST_LINKS:
            del self._links[next(iter(self._links))]

    def forget(self, address: str) -> None:
        self._links.pop(address, None)

    def add_to(self, load: DecodeLoad | PrefillLoad, now: float) -> None:
        load.default_link_token_seconds = self._guess
        for address, link in self._links.items():
            if link.seconds >= _LEAST_LINK_SECONDS:
                load.link_token_seconds[address] = self._token_seconds(link, now)

    def _token_seconds(self, link: _Link, now: float) -> float:
        measured = link.seconds / link.tokens
        faded = 1 - math.exp((link.at - now) / _LINK_FADE_SECONDS) if self._fades else 0
        return measured * math.pow(min(1, self._guess / measured), faded)
