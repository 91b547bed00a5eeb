"""Runs a step's streams through the model, and samples their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from decode_node.step.scheduled import ScheduledStream
from engine.graph.backend import Backend, Capacity, run_whole, warm_up
from engine.graph.batch import NO_TOKEN, Batch, SamplingParams
from engine.sampling.edits import LogitsEdit, apply_edits, sampling_after
from engine.sampling.logprobs import token_logprobs
from kvrelay.v1.common_pb2 import TokenLogprobs

# Rows of logits beyond one for each stream, so that even a full batch can score or draft.
_SPARE_ROWS = 32


class SamplerOutput(NamedTuple):
    """One stream's new tokens. There are none in mid-prompt, and several after a good draft."""

    tokens: list[int]
    logprobs: list[TokenLogprobs]  # empty unless asked for
    finite: bool = True  # whether its logits were. If not, it has no tokens.


def capacity_for(sequences: int, rows: int) -> Capacity:
    samples = min(sequences + _SPARE_ROWS, rows)
    return Capacity(rows, rows, sequences=samples, samples=samples)


class ModelRunner:
    def __init__(
        self,
        backend: Backend,
        capacity: Capacity,
        kv: Tensor,
        table_columns: int,
        states: Tensor | None = None,
    ) -> None:
        self._table_columns = table_columns
        self.capacity = capacity
        self._backend = backend
        self._kv = kv
        self._states = states
        self._workspace = backend.workspace(capacity)
        self._logits = self._workspace.view(backend.program.output)  # [sampled row, vocabulary]
        self._batch: Batch | None = None  # the latest
        warm_up(self._workspace, kv)

    def execute(self, scheduled: Sequence[ScheduledStream]) -> list[SamplerOutput]:
        """Runs one step. That is one call to the back end, or two if any logits are edited."""
        entries = [entry for each in scheduled for entry in each.entries()]
        batch = Batch(entries, self._table_columns, self._states)
        self._batch = batch
        unedited: dict[int, Tensor] = {}
        if any(each.edited for each in scheduled):
            unedited = self._run_edited(batch, scheduled)
        else:
            run_whole(self._backend, self._workspace, batch, self._kv)
        sampled = batch.sampled.tolist()
        return [self._output(each, sampled, unedited.get(i)) for i, each in enumerate(scheduled)]

    def execute_next(self, samplings: Sequence[SamplingParams]) -> list[int]:
        """Runs the tokens that the latest step has sampled, one for each stream, and samples on."""
        batch = self._batch
        assert batch is not None
        batch.advance(samplings)
        run_whole(self._backend, self._workspace, batch, self._kv)
        return list(batch.sampled.tolist())

    def _run_edited(self, batch: Batch, scheduled: Sequence[ScheduledStream]) -> dict[int, Tensor]:
        """Edits the logits before the last op, which samples.

        Logprobs are of the unedited logits, so it returns copies of those, by the stream's index.
        """
        unedited = {}
        edits: list[LogitsEdit | None] = []
        with sampling_after(self._backend, self._workspace, batch, self._kv):
            for index, each in enumerate(scheduled):
                if each.edited and each.stream.top_logprobs is not None:
                    unedited[index] = self._logits[each.sampled_rows].clone()
                edits += [None] * each.num_scored
                edits += each.edits
            apply_edits(self._logits, edits)
        return unedited

    def _output(
        self, scheduled: ScheduledStream, sampled: list[int], unedited: Tensor | None
    ) -> SamplerOutput:
        if NO_TOKEN in sampled[scheduled.first_row : scheduled.first_row + scheduled.num_rows]:
            return SamplerOutput([], [], finite=False)
        if scheduled.num_scored:
            self._score_prompt(scheduled)
        tokens = scheduled.accepted(sampled)
        alternatives = scheduled.stream.top_logprobs
        if not tokens or alternatives is None:
            return SamplerOutput(tokens, [])
        logits = self._logits[scheduled.sampled_rows] if unedited is None else unedited
        logprobs = token_logprobs(logits[: len(tokens)], tokens, alternatives)
        return SamplerOutput(tokens, list(logprobs))

    def _score_prompt(self, scheduled: ScheduledStream) -> None:
        stream = scheduled.stream
        scores = stream.prompt_logprobs
        assert scores
        first = stream.num_computed + 1  # a row's logits are those of the token after it
        following = stream.tokens[first : first + scheduled.num_scored]
        logits = self._logits[scheduled.scored_rows]
        scores.extend(token_logprobs(logits, following, scores.alternatives))
