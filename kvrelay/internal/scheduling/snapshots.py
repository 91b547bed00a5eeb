"""Where a prompt's recurrent state is kept, for later prompts that begin alike.

KV can be used again up to any block. A recurrent state cannot be wound back, so a prefix is usable
only up to a snapshot. A snapshot is as large as the KV of a few thousand tokens, so they are few.
"""

from collections.abc import Iterable, Sequence

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

INTERVAL_TOKENS = 512
# Prompts part mostly near their end. Further from it than this many intervals, they double.
_INTERVALS_PER_DISTANCE = 8
_MOST_FORK_POINTS = 8
# A chat's next turn may render the opening of the answer otherwise, such as without "<think>".
_ANSWER_OPENING_TOKENS = 8


def prompt_end(num_tokens: int) -> int:
    """Returns the position of the snapshot that stands for the end of a prompt."""
    return _block_start(max(num_tokens - _ANSWER_OPENING_TOKENS, 0))


def snapshot_positions(begin: int, end: int, fork_points: Sequence[int]) -> list[int]:
    """Lists where to take snapshots while computing [begin, end), the most useful first."""
    forks = map(_block_start, [end, *fork_points[:_MOST_FORK_POINTS]])
    intervals = []
    interval = INTERVAL_TOKENS
    position = end
    while position > begin:
        if end - position >= _INTERVALS_PER_DISTANCE * interval:
            interval *= 2
        position = (position - 1) // interval * interval
        intervals.append(position)
    return [each for each in dict.fromkeys([*forks, *intervals]) if begin < each <= end]


def resumable_blocks(blocks: int, snapshots: Iterable[int]) -> int:
    """Cuts a prefix of so many blocks back to the last of these snapshots' positions."""
    within = (position for position in snapshots if position <= blocks * BLOCK_TOKENS)
    return max(within, default=0) // BLOCK_TOKENS


def _block_start(position: int) -> int:
    return position - position % BLOCK_TOKENS
