"""M-RoPE: each pair of a head's channels turns by a token's time, its row or its column.

Text has one position on all three axes. A picture's tokens have the time of its first one, and
their rows and columns count on from that. The text after it goes on from the highest, so a picture
takes only as many positions as its longer side has tokens:

    token    a  b  .  .  .  .  .  .  c      a picture of 2 rows and 3 columns
    time     0  1  2  2  2  2  2  2  5
    row      0  1  2  2  2  3  3  3  5
    column   0  1  2  3  4  2  3  4  5

A decode node computes only text, so it needs nothing but `Entry.rope_shift`, which here is -3.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from engine.graph.program import Value
from engine.graph.recorder import Ops
from engine.models.config_file import ConfigFile
from engine.models.decoder import Decoder
from engine.models.rope import Rope, rope_parameters
from engine.models.vision.blocks import coordinates, text_file
from kvrelay.internal.errors import SetupError
from kvrelay.v1.prefill_pb2 import PromptPicture

_AXES = 3


@dataclass(frozen=True)
class Mrope:
    """How the pairs are shared out between the axes."""

    sections: tuple[int, ...]  # each axis's number of pairs
    interleaved: bool  # whether the axes take turns, and do not each have a run

    @classmethod
    def read(cls, raw: dict[str, Any], default: list[int], *, interleaved: bool) -> Self:
        rope = ConfigFile(rope_parameters(text_file(raw)), "The RoPE section of config.json")
        rope.defaults(mrope_section=default)
        rope.expect("mrope_interleaved", interleaved)
        return cls(tuple(map(int, rope.numbers("mrope_section", _AXES))), interleaved)

    def adapt(self, decoder: Decoder, deepstack: int = 0) -> Decoder:
        """Returns the decoder with inputs for its angles, and for features."""
        rope = decoder.attentions[0].rope
        assert rope
        fields = vars(replace(decoder, takes_features=True, deepstack=deepstack))
        return MropeDecoder(**fields, rope=rope, axes=self._axes(len(rope.frequencies)))

    def _axes(self, pairs: int) -> tuple[int, ...]:
        if self.interleaved:  # time takes the turns of an axis that has had its share
            turns = (divmod(pair, _AXES) for pair in range(pairs))
            return tuple(axis if turn < self.sections[axis] else 0 for turn, axis in turns)
        if sum(self.sections) != pairs:
            raise SetupError(f"In config.json, mrope_section must add up to {pairs}.")
        return tuple(axis for axis, count in enumerate(self.sections) for _ in range(count))


@dataclass(frozen=True, kw_only=True)
class MropeDecoder(Decoder):
    """Takes its angles as an input."""

    rope: Rope
    axes: tuple[int, ...]  # of each pair

    def record_angles(self, ops: Ops, rope: Rope) -> Value:
        return ops.input(2 * len(rope.frequencies))

    def row_inputs(
        self, tokens: Sequence[int], pictures: Sequence[PromptPicture], rows: range
    ) -> list[Tensor]:
        positions = _positions(len(tokens), pictures)[rows.start : rows.stop]
        angles = positions[:, list(self.axes)] * torch.tensor(self.rope.frequencies)
        return [torch.cat([angles.cos(), angles.sin()], 1) * self.rope.magnitude]


def _positions(length: int, pictures: Sequence[PromptPicture]) -> Tensor:
    """Returns [token, axis] for a whole prompt."""
    positions = torch.arange(length)[:, None].repeat(1, _AXES)
    for picture in pictures:
        begin, end = picture.positions.begin, picture.positions.end
        positions[begin:end] = int(positions[begin, 0])
        positions[begin:end, 1:] += coordinates(*_grid(picture)).flatten(0, 1)
        positions[end:] -= end - begin - picture.rope_positions
    return positions


def _grid(picture: PromptPicture) -> tuple[int, int]:
    """Returns the rows and columns of a picture's tokens."""
    longer = picture.rope_positions
    shorter = (picture.positions.end - picture.positions.begin) // longer
    return (shorter, longer) if picture.width >= picture.height else (longer, shorter)
