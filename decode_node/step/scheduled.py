"""A stream's part in one step: the tokens that it runs, and the rows of logits that it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from decode_node.scheduling.states import MOST_DRAFTED_WITH_STATE
from decode_node.speculation.drafter import LiveStream
from decode_node.step.stream import Stream
from engine.graph.batch import Entry
from engine.kv.state_pool import StatePool
from engine.sampling.edits import LogitsEdit

# An entry of up to so many rows takes the CPU's decode attention, and rounds as single rows do.
_DECODE_ROWS = 8


@dataclass(slots=True)
class ScheduledStream:
    """Its rows of logits are first those that score its prompt, and then those that are sampled."""

    stream: Stream
    num_tokens: int  # of those that it has left
    draft: Sequence[int]  # a guess at the tokens after those
    num_scored: int  # rows of logits that are for the prompt's logprobs
    edits: Sequence[LogitsEdit | None]  # one for each row that is sampled
    first_row: int
    num_rows: int

    @classmethod
    def of(
        cls, stream: Stream, num_tokens: int, draft: Sequence[int], first_row: int, spare_rows: int
    ) -> Self:
        """Cuts the work to at most `spare_rows` beyond the one row that every stream is sure of."""
        if stream.prompt_logprobs:
            num_tokens = min(num_tokens, 1 + spare_rows)
        edits: Sequence[LogitsEdit | None] = ()
        if num_tokens == stream.tokens_left:
            draft = draft[:spare_rows]
            edits = stream.processor.edits(draft) if stream.processor else [None] * (1 + len(draft))
            draft = draft[: len(edits) - 1]
        num_scored = num_tokens - bool(edits) if stream.prompt_logprobs else 0
        return cls(stream, num_tokens, draft, num_scored, edits, first_row, num_scored + len(edits))

    @property
    def edited(self) -> bool:
        return any(self.edits)

    @property
    def scored_rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.num_scored)

    @property
    def sampled_rows(self) -> slice:
        return slice(self.first_row + self.num_scored, self.first_row + self.num_rows)

    def entries(self) -> list[Entry]:
        """Returns its entries of the batch. There is one, unless its draft is long.

        The rows of an entry share one reading of the stream's KV.
        """
        stream = self.stream
        begin = stream.num_computed
        tokens = stream.tokens[begin : begin + self.num_tokens]
        table = stream.block_table.pages
        state = stream.state.slots if stream.state else None
        entry = partial(Entry, state=state, adapter=stream.adapter, rope_shift=stream.rope_shift)
        if not self.draft:
            sampling = stream.sampling if self.num_rows else None
            return [entry(tokens, begin, table, sampling, self.num_rows)]
        tokens += self.draft
        entries = []
        for start in range(0, len(tokens), _DECODE_ROWS):
            rows = tokens[start : start + _DECODE_ROWS]
            entries.append(entry(rows, begin + start, table, stream.sampling, len(rows)))
        return entries

    def accepted(self, sampled: list[int]) -> list[int]:
        """Picks its tokens from the batch's, up to the first that differs from the draft.

        A draw depends only on the seed, the position and the logits, so these are the very tokens
        that a step for each would have drawn.
        """
        tokens = sampled[self.sampled_rows]
        for index, drafted in enumerate(self.draft):
            if tokens[index] != drafted:
                return tokens[: index + 1]
        return tokens


def assign_rows(
    batch: Sequence[tuple[Stream, int]], drafts: Mapping[Stream, list[int]], logit_rows: int
) -> list[ScheduledStream]:
    """Shares the step's rows of logits out among the scheduler's batch."""
    scheduled = []
    row = 0
    spare_rows = logit_rows - len(batch)
    for stream, num_tokens in batch:
        each = ScheduledStream.of(stream, num_tokens, drafts.get(stream, ()), row, spare_rows)
        scheduled.append(each)
        row += each.num_rows
        spare_rows -= each.num_rows - 1
    return scheduled


def fit_drafts(
    drafts: Mapping[LiveStream, list[int]], num_streams: int, states: StatePool
) -> dict[LiveStream, list[int]]:
    """Cuts the drafts so that each of their tokens, and each stream, can have a state slot."""
    spare = max(states.num_free - num_streams, 0)
    fitted = {}
    for stream, draft in drafts.items():
        fitted[stream] = draft[: min(spare, MOST_DRAFTED_WITH_STATE)]
        spare -= len(fitted[stream])
    return fitted


def reserve_states(scheduled: Sequence[ScheduledStream]) -> None:
    """Takes the state slots that a step writes: those that it needs, and then any for snapshots."""
    for each in scheduled:
        assert each.stream.state
        end = each.stream.num_computed + each.num_tokens
        each.stream.state.reserve(end)
        each.stream.state.reserve_draft(end, len(each.draft))
    for each in scheduled:
        assert each.stream.state
        begin = each.stream.num_computed
        each.stream.state.reserve_snapshots(begin, begin + each.num_tokens)
