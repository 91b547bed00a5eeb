"""The routes of the calls that a router has open on one decode node, for GET /mesh."""

from collections.abc import Sequence
from typing import TypedDict


class RouteUse(TypedDict):
    prefill: tuple[str, ...]  # addresses, in the order of a chain
    prompts: list[str]  # the ids of the calls that have had no token
    streams: int  # the number of the others


class OpenRoutes:
    def __init__(self) -> None:
        self._chains: dict[str, tuple[str, ...]] = {}  # by call id
        self._streaming: set[str] = set()

    def open(self, call_id: str, prefill_addresses: Sequence[str]) -> None:
        self._chains[call_id] = tuple(prefill_addresses)

    def begin_output(self, call_id: str) -> None:
        self._streaming.add(call_id)

    def close(self, call_id: str) -> None:
        del self._chains[call_id]
        self._streaming.discard(call_id)

    def describe(self) -> list[RouteUse]:
        """Groups the calls by their prefill nodes."""
        uses: dict[tuple[str, ...], RouteUse] = {}
        for call_id, chain in self._chains.items():
            use = uses.setdefault(chain, RouteUse(prefill=chain, prompts=[], streams=0))
            if call_id in self._streaming:
                use["streams"] += 1
            else:
                use["prompts"].append(call_id)
        return list(uses.values())
