"""What a decode node needs from a method of speculation, and what it shows one of a stream."""

from collections.abc import Mapping
from typing import Protocol

from engine.graph.batch import SamplingParams
from engine.sampling.processor import LogitsProcessor


class LiveStream(Protocol):
    """A stream that is generating. A drafter changes nothing in it."""

    tokens: list[int]  # prompt, then output; they only grow
    max_length: int
    stop_tokens: frozenset[int]
    salt: bytes | None  # None keeps it out of any prefix cache
    max_stall: float
    sampling: SamplingParams
    processor: LogitsProcessor | None


class Drafter(Protocol):
    """Guesses tokens. A wrong guess costs only time, since the target model draws every token."""

    def propose(self, limits: Mapping[LiveStream, int]) -> dict[LiveStream, list[int]]:
        """Guesses the next tokens of some streams, where that is likely to pay.

        `limits` has every stream of the step, with the most tokens that its draft may have.
        A draft has no stop token, since nothing is drawn after one.
        """

    def accept(self, stream: LiveStream) -> None:
        """Learns from the tokens that a stream has drawn in the step after `propose`."""

    def release(self, stream: LiveStream) -> None:
        """Forgets a stream that has ended. It may never have seen it."""
