"""What the families of vision towers have in common."""

from collections.abc import Generator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from engine.graph.program import Table
from engine.models.config import Network
from engine.models.decoder import Decoder

VISION = "vision"  # the program that takes patches through the transformer
PROJECTOR = "projector"  # the one that turns its output into features for the decoder

# Yields after each short piece of work, and returns the result.
Pieces = Generator[None, None, Tensor]


class Run(Protocol):
    @property
    def tables(self) -> Mapping[Table, Tensor]:
        """The content of the tower's `tables`."""

    def __call__(self, name: str, inputs: Sequence[Tensor], lengths: Sequence[int] = ()) -> Pieces:
        """Runs one of the tower's programs, and returns its output, [row, width].

        Each input is [row, width]. `lengths` are the rows of each sequence that attends to itself.
        By default there is one.
        """


class Tower(Protocol):
    """Turns a picture's pixels into features, which take the place of some tokens' embeddings."""

    @property
    def networks(self) -> Mapping[str, Network]:
        """Its programs by name. A program's rows are fixed, so merging patches takes two."""

    @property
    def tables(self) -> Sequence[Table]:
        """The small tensors that `encode` reads itself, between its programs."""

    def encode(self, run: Run, pixels: Tensor) -> Pieces:
        """Takes what the family's processor made, and returns [feature token, feature width]."""

    def adapt(self, decoder: Decoder) -> Decoder:
        """Returns the decoder as a prefill node records it, with inputs for the features."""
