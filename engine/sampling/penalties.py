"""The few tokens whose logits a sequence's biases and penalties change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.sampling.params import LogitsParams

_BIAS, _DIVISOR, _COUNT = range(3)
# Taken from a stop token that comes too soon. It is finite, so that if nothing else may be drawn,
# the stop token still can.
_TOO_SOON = np.float32(1e25)


@dataclass(frozen=True)
class Penalties:
    """Never changes, so trying out a draft needs no undoing. A copy takes microseconds."""

    params: LogitsParams
    ids: NDArray[np.int64]  # [token], each once, and first the stop tokens that min_tokens bans
    table: NDArray[np.float32]  # [3, token]: bias, repetition divisor, and count in the output
    num_stops: int

    @classmethod
    def of(
        cls,
        params: LogitsParams,
        stops: Sequence[int],
        prompt: Sequence[int],
        output: Sequence[int],
    ) -> "Penalties":
        counted = np.array(output if params.penalises else [], np.int64)
        seen = np.array(prompt if params.repetition_penalty != 1 else [], np.int64)
        seen = np.concatenate([seen, counted])
        biased = np.array(list(params.logit_bias), np.int64)
        first = np.array(stops if params.min_tokens else [], np.int64)
        ids = np.concatenate([first, np.setdiff1d(np.concatenate([seen, biased]), first)])

        dense = np.zeros((3, ids.max(initial=0) + 1), np.float32)
        dense[_BIAS, biased] = list(params.logit_bias.values())
        dense[_DIVISOR] = 1
        dense[_DIVISOR, seen] = params.repetition_penalty
        np.add.at(dense[_COUNT], counted, 1)
        return cls(params, ids, dense[:, ids], len(first))

    def after(self, token: int) -> "Penalties":
        """Returns the penalties once `token` is in the output too."""
        if not self.params.penalises:
            return self
        ids = self.ids
        column = np.flatnonzero(ids == token)
        if len(column):
            table = self.table.copy()
        else:
            ids = np.append(ids, token)
            column = np.array([-1])
            table = np.hstack([self.table, np.zeros((3, 1), np.float32)])
        table[_DIVISOR, column] = self.params.repetition_penalty
        table[_COUNT, column] += 1
        return Penalties(self.params, ids, table, self.num_stops)

    def terms(self, output_length: int) -> NDArray[np.float32]:
        """Returns [3, token]: what is added to each logit, then divides it, and is then taken."""
        params = self.params
        bias, divisor, count = self.table
        cost = params.frequency_penalty * count + params.presence_penalty * np.sign(count)
        if output_length < params.min_tokens:
            cost[: self.num_stops] = _TOO_SOON
        return np.stack([bias, divisor, cost])
