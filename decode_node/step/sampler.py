"""Runs a step's shares through the model, and draws their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from decode_node.step.share import Share
from engine.graph.backend import Backend, Capacity, run_whole, warm_up
from engine.graph.batch import NO_TOKEN, Batch
from engine.sampling.edits import Edit, apply_edits
from engine.sampling.logprobs import token_logprobs
from kvrelay.v1.common_pb2 import TokenLogprobs

# Rows of logits beyond one for each stream, so that even a full batch can score or draft.
_SPARE_ROWS = 32


class Drawn(NamedTuple):
    """What one share drew, row by row."""

    tokens: list[int]
    logprobs: list[TokenLogprobs]  # empty unless asked for
    finite: bool = True  # whether its logits were. If not, it drew nothing.


def capacity_for(sequences: int, rows: int) -> Capacity:
    samples = min(sequences + _SPARE_ROWS, rows)
    return Capacity(rows, rows, sequences=samples, samples=samples)  # a drafted row is a sequence


class Sampler:
    def __init__(self, backend: Backend, capacity: Capacity, kv: Tensor) -> None:
        self.capacity = capacity
        self._backend = backend
        self._kv = kv
        self._workspace = backend.workspace(capacity)
        self._logits = self._workspace.view(backend.program.output)
        warm_up(self._workspace, kv)

    def run(self, shares: Sequence[Share]) -> list[Drawn]:
        batch = Batch([entry for share in shares for entry in share.entries()])
        unedited: dict[int, Tensor] = {}
        if any(share.edited for share in shares):
            unedited = self._run_edited(batch, shares)
        else:
            run_whole(self._backend, self._workspace, batch, self._kv)
        sampled, results = batch.sampled.tolist(), []
        for index, share in enumerate(shares):
            if NO_TOKEN in sampled[share.first_row : share.first_row + share.rows]:
                results.append(Drawn([], [], finite=False))
                continue
            if share.scored:
                self._score(share)
            tokens, logprobs = share.output(sampled), []
            if tokens and (alternatives := share.stream.top_logprobs) is not None:
                logits = unedited.get(index, self._logits[share.drawn_rows])[: len(tokens)]
                logprobs = list(token_logprobs(logits, tokens, alternatives))
            results.append(Drawn(tokens, logprobs))
        return results

    def _run_edited(self, batch: Batch, shares: Sequence[Share]) -> dict[int, Tensor]:
        """Stops before the last op, which draws. Returns the logits that logprobs still need."""
        program, workspace = self._backend.program, self._workspace
        ops, rows, heads = len(program.instructions), range(len(batch)), range(program.kv_heads)
        workspace.load(batch, self._kv)
        workspace.run(range(ops - 1), rows, heads)
        unedited = {
            index: self._logits[share.drawn_rows].clone()
            for index, share in enumerate(shares)
            if share.edited and share.stream.top_logprobs is not None
        }
        edits: list[Edit | None] = []
        for share in shares:
            edits += [*[None] * share.scored, *share.edits]
        apply_edits(self._logits, edits)
        workspace.run(range(ops - 1, ops), rows, heads)
        return unedited

    def _score(self, share: Share) -> None:
        stream, logits = share.stream, self._logits[share.scored_rows]
        if scores := stream.prompt_scores:
            following = stream.tokens[stream.computed + 1 : stream.computed + 1 + share.scored]
            scores.extend(token_logprobs(logits, following, scores.alternatives))
