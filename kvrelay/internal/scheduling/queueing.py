"""The two rules by which nodes order prompts. Routers apply them too, to predict the wait."""

from bisect import bisect_left

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys

Rank = tuple[int, float]

# A second of waiting counts as this much less work. So a prompt with w seconds left is overtaken
# only by those of its priority that arrive within 4w of it.
AGEING = 0.25


def rank(priority: int, seconds_left: float, waiting_since: float) -> Rank:
    """The lowest runs first."""
    return priority, seconds_left + AGEING * waiting_since


def after_running(waiting_since: float, seconds: float, now: float) -> float:
    """Running uses up what waiting has earned, or a long prompt's last part would hold up all."""
    return min(now, waiting_since + seconds / AGEING)


def blocks_to_await(keys: Keys, new_tokens: int, held: int, leader: Keys, tokens_left: int) -> int:
    """The blocks that a prompt shares with one in progress, or 0 if it should not wait for them.

    It holds `held` blocks, and lacks `new_tokens`. It waits if that saves a quarter of its work,
    unless the leader has much more left to do than the prompt has in all.
    """
    least = held + 1 + new_tokens // (4 * BLOCK_TOKENS)
    most = min(len(keys), len(leader))
    if least > most or keys[least - 1] != leader[least - 1] or tokens_left > 1.5 * new_tokens:
        return 0
    return bisect_left(range(most), True, least, key=lambda i: keys[i] != leader[i])
