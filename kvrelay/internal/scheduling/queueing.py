"""The two rules by which nodes order prompts. Routers apply them too, to predict the wait.

The prompt with the least work left runs first, and waiting counts in its favour. And a prompt
that begins like one in progress, its leader, waits for that one's KV instead of computing it again.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Protocol, TypeVar

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys

Rank = tuple[int, float]

# A second of waiting counts as this much less work. So a prompt with w seconds left is overtaken
# only by those of its priority that arrive within 4w of it.
AGEING = 0.25


def rank(priority: int, seconds_left: float, waiting_since: float) -> Rank:
    """Returns a prompt's place in the queue. The lowest runs first."""
    return priority, seconds_left + AGEING * waiting_since


def after_running(waiting_since: float, seconds: float, now: float) -> float:
    """Returns a prompt's `waiting_since` once it has run for `seconds`.

    Running uses up what waiting has earned. Otherwise nothing could overtake the last part of a
    long prompt.
    """
    return min(now, waiting_since + seconds / AGEING)


class Leader(Protocol):
    """A prompt whose KV is being computed or received."""

    @property
    def keys(self) -> Keys: ...

    @property
    def tokens_left(self) -> int: ...

    @property
    def min_shared_blocks(self) -> int:
        """A shorter prefix of it will be of no use, since the window before it never arrives."""


L = TypeVar("L", bound=Leader)


def find_leader(
    keys: Keys, num_tokens: int, cached_blocks: int, candidates: Iterable[L]
) -> tuple[int, L | None]:
    """Returns the leading blocks that a prompt need not compute, and whom it must wait for, if any.

    It waits for the candidate with which it shares the most, if that saves a quarter of its work.
    It does not wait for one that has much more left to do than the prompt has in all.
    """
    new_tokens = num_tokens - cached_blocks * BLOCK_TOKENS
    worthwhile = cached_blocks + 1 + new_tokens // (4 * BLOCK_TOKENS)
    blocks = cached_blocks
    leader = None
    for candidate in candidates:
        if candidate.tokens_left > 1.5 * new_tokens:
            continue
        least = max(worthwhile, candidate.min_shared_blocks)
        shared = _shared_blocks(keys, candidate.keys, least)
        if shared > blocks:
            blocks = shared
            leader = candidate
    return blocks, leader


def _shared_blocks(keys: Keys, others: Keys, least: int) -> int:
    """Counts the leading keys that are equal, or returns 0 if they are fewer than `least`."""
    most = min(len(keys), len(others))
    if least > most or keys[least - 1] != others[least - 1]:
        return 0
    return bisect_left(range(most), True, least, key=lambda i: keys[i] != others[i])
