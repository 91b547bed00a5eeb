"""Which models are loaded, by their memory. Pure functions."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Memory(NamedTuple):
    host_bytes: int
    card_share: float = 0.0  # of each GPU


class Occupant(NamedTuple):
    """A loaded model that could be unloaded."""

    key: str
    memory: Memory
    is_closing: bool  # it has been chosen before, and finishes its requests
    is_busy: bool
    is_replaced: bool  # it answers for a successor that is not ready yet
    last_used: float


def fits(parts: Iterable[Memory], budget: Memory) -> bool:
    host_bytes, card_share = map(sum, zip(Memory(0), *parts, strict=True))
    return bool(host_bytes <= budget.host_bytes and round(card_share, 6) <= budget.card_share)


def choose_victims(
    needed: Memory, budget: Memory, staying: Sequence[Memory], occupants: Sequence[Occupant]
) -> list[str] | None:
    """Returns the occupants to unload so that `needed` fits, or None if all of them are too few.

    The idle go first, the least recently used first. None goes that the others make needless.
    """
    if not fits([needed, *staying], budget):
        return None
    kept = [needed, *staying]
    victims = []
    for occupant in sorted(occupants, key=_unloading_order, reverse=True):
        if fits([*kept, occupant.memory], budget):
            kept.append(occupant.memory)
        else:
            victims.append(occupant.key)
    return victims


def spare_bytes(pinned: Sequence[int], unpinned: Sequence[int], budget_bytes: int) -> int:
    """Returns what is left for larger KV caches, given each model's least memory.

    All models stay loaded if they can. Otherwise the largest must fit beside the pinned ones, and
    the result is negative if it does not.
    """
    beside_pinned = budget_bytes - sum(pinned)
    if sum(unpinned) <= beside_pinned:
        return beside_pinned - sum(unpinned)
    return beside_pinned - max(unpinned, default=0)


def _unloading_order(occupant: Occupant) -> tuple[bool, int, float]:
    harm = 1 if occupant.is_replaced else 2 * occupant.is_busy
    return not occupant.is_closing, harm, occupant.last_used
