"""Where a prompt's pictures lie and what they cost, as nodes and routers both reckon it."""

from collections.abc import Sequence
from hashlib import sha256

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.v1.prefill_pb2 import PromptPicture

Pictures = Sequence[PromptPicture]


def pictures_end(pictures: Pictures) -> int:
    """Returns the position after the last picture. Only a prefill node computes those before."""
    return pictures[-1].positions.end if pictures else 0


def rope_shift(pictures: Pictures) -> int:
    """Returns what to add to a position after the pictures, for its rotary position."""
    return sum(
        each.rope_positions - (each.positions.end - each.positions.begin)
        for each in pictures
        if each.rope_positions
    )


def overlapping(pictures: Pictures, begin: int, end: int) -> list[PromptPicture]:
    """Returns the pictures that have a position in [begin, end)."""
    return [p for p in pictures if max(p.positions.begin, begin) < min(p.positions.end, end)]


def outside_pictures(pictures: Pictures, position: int) -> int:
    """Moves a position that is inside a picture back to its start.

    No pass may end inside one, since in some families a picture's tokens attend both ways.
    """
    spans = (each.positions for each in pictures)
    return next((span.begin for span in spans if span.begin < position < span.end), position)


def features_key(cache_salt: bytes, picture: PromptPicture) -> bytes:
    """Names a picture's features in a prefill node's cache. The salt keeps tenants apart."""
    return sha256(cache_salt + picture.digest).digest()


def announced(key: bytes) -> int:
    """Returns the number by which a status lists a key of features."""
    return int.from_bytes(key[:8], "little")


def tower_seconds(cost: Cost, picture: PromptPicture) -> float:
    """Predicts the time to encode a picture, from a node's `picture_cost`."""
    return cost.fixed + sum(cost.seconds(0, patches) - cost.fixed for patches in picture.tiles)


def check_places(pictures: Pictures, num_tokens: int) -> None:
    """Raises ValueError, with a message for the caller, unless they lie in order in the tokens."""
    end = 0
    for each in pictures:
        if not end <= each.positions.begin < each.positions.end <= num_tokens:
            raise ValueError(
                f"The pictures must lie apart, in order, before position {num_tokens}."
            )
        end = each.positions.end
        if each.rope_positions > end - each.positions.begin:
            raise ValueError("A picture cannot take more rotary positions than it has tokens.")
