"""A stream's part in one step: the tokens that it runs, and the rows of logits that it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from decode_node.stream import Stream
from engine.graph.batch import Entry
from engine.sampling.edits import Edit


@dataclass(slots=True)
class Share:
    stream: Stream
    count: int  # of its pending tokens
    draft: Sequence[int]  # a guess at the tokens after those
    scored: int  # rows of logits that are for the prompt's logprobs
    edits: Sequence[Edit | None]  # one for each row after those, at which a token is drawn
    first_row: int

    @classmethod
    def of(
        cls, stream: Stream, count: int, draft: Sequence[int], first_row: int, spare_rows: int
    ) -> "Share":
        """It takes at most `spare_rows` beyond the one row that every stream is sure of."""
        if stream.prompt_scores:
            count = min(count, 1 + spare_rows)
        edits: Sequence[Edit | None] = ()
        if count == stream.pending:
            draft = draft[:spare_rows]
            edits = stream.editor.edits(draft) if stream.editor else [None] * (1 + len(draft))
            draft = draft[: len(edits) - 1]
        scored = count - bool(edits) if stream.prompt_scores else 0
        return cls(stream, count, draft, scored, edits, first_row)

    @property
    def rows(self) -> int:
        return self.scored + len(self.edits)

    @property
    def edited(self) -> bool:
        return any(self.edits)

    @property
    def scored_rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.scored)

    @property
    def drawn_rows(self) -> slice:
        return slice(self.first_row + self.scored, self.first_row + self.rows)

    def entries(self) -> list[Entry]:
        """Each drafted token is an entry, and so takes the kernels of a step that has no draft.

        Those of a prompt's attention are slower over a few rows, and round differently.
        """
        stream, rows = self.stream, self.rows - len(self.draft)
        end, table, draw = stream.computed + self.count, stream.blocks, stream.draw
        tokens = stream.tokens[stream.computed : end]
        return [
            Entry(tokens, stream.computed, table, draw if rows else None, rows),
            *(Entry([token], at, table, draw) for at, token in enumerate(self.draft, end)),
        ]

    def output(self, sampled: list[int]) -> list[int]:
        """Its draws, up to the first that differs from the draft.

        A draw depends only on the seed, the position and the logits, so these are the very tokens
        that a step for each would have drawn.
        """
        drawn = sampled[self.drawn_rows]
        for index, token in enumerate(self.draft):
            if drawn[index] != token:
                return drawn[: index + 1]
        return drawn


def share_out(
    scheduled: Sequence[tuple[Stream, int]], drafts: Mapping[Stream, list[int]], logit_rows: int
) -> list[Share]:
    shares, row, spare = [], 0, logit_rows - len(scheduled)
    for stream, count in scheduled:
        shares.append(share := Share.of(stream, count, drafts.get(stream, ()), row, spare))
        row, spare = row + share.rows, spare - (share.rows - 1)
    return shares
