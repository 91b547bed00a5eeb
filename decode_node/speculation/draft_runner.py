"""Runs streams' contexts through the draft model."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from decode_node.speculation.draft_cache import DraftContext
from decode_node.speculation.step_times import StepTimes
from engine.graph.backend import run_whole, warm_up
from engine.graph.batch import NO_TOKEN, Batch, Entry, SamplingParams
from engine.loading.loaded_model import LoadedDraft
from engine.sampling.edits import LogitsEdit, apply_edits, sampling_after


class Guess(NamedTuple):
    token: int
    confidence: float  # the probability that the draft model gave it


class DraftRunner:
    def __init__(
        self, draft: LoadedDraft, target_vocab_size: int, cores: Callable[[], int]
    ) -> None:
        """The two models' embeddings may be padded to different sizes."""
        self.times = StepTimes(draft.speed.cost, draft.capacity.samples)
        self._draft = draft
        self._cores = cores
        self._workspace = draft.backend.workspace(draft.capacity)
        self._logits = self._workspace.view(draft.backend.program.output)  # [row, vocabulary]
        self._vocab_size = self._logits.shape[1]
        self._target_vocab_size = target_vocab_size
        warm_up(self._workspace, draft.kv)

    def prefill(self, chunks: Sequence[tuple[DraftContext, int]]) -> None:
        """Computes the KV of so many more tokens of each context."""
        spans = [(each.num_computed, each.num_computed + count) for each, count in chunks]
        batch = self._batch([self._entry(context, count, None) for context, count in chunks])
        started = time.perf_counter()
        run_whole(self._draft.backend, self._workspace, batch, self._draft.kv)
        self._draft.speed.observe(spans, (time.perf_counter() - started) * self._cores())
        for context, count in chunks:
            context.num_computed += count

    def guess(
        self, contexts: Sequence[DraftContext], edits: Sequence[LogitsEdit | None]
    ) -> list[Guess | None]:
        """Computes the rest of each context, and draws its next token with the target's noise.

        The same noise makes the two models agree far more often than independent draws would.
        A guess is None if the target could not draw it.
        """
        started = time.perf_counter()
        batch = self._batch([self._entry(c, c.tokens_left, c.stream.sampling) for c in contexts])
        for row, context in enumerate(contexts):
            if context.num_skipped:
                position = len(context.tokens) + context.num_skipped
                batch.noise_keys[row] = context.stream.sampling.noise_key(position)
        self._run(batch, edits)
        for context in contexts:
            context.num_computed = len(context.tokens)

        tokens = batch.sampled.tolist()
        probabilities = self._logits[: len(tokens)].softmax(1)
        drawn = torch.from_numpy(batch.sampled).to(probabilities.device, torch.int64).clamp(min=0)
        confidences = probabilities.gather(1, drawn[:, None]).flatten().tolist()
        self.times.observe(len(contexts), time.perf_counter() - started)
        return [
            # Logits that are not finite give NaN, which is not at least 0.
            Guess(token, p) if NO_TOKEN < token < self._target_vocab_size and p >= 0 else None
            for token, p in zip(tokens, confidences, strict=True)
        ]

    def _run(self, batch: Batch, edits: Sequence[LogitsEdit | None]) -> None:
        draft = self._draft
        if not any(edits):
            run_whole(draft.backend, self._workspace, batch, draft.kv)
            return
        if self._vocab_size != self._target_vocab_size:
            edits = [edit and edit.resized(self._vocab_size) for edit in edits]
        with sampling_after(draft.backend, self._workspace, batch, draft.kv):
            apply_edits(self._logits, edits)

    def _batch(self, entries: Sequence[Entry]) -> Batch:
        return Batch(entries, states=self._draft.states)

    def _entry(self, context: DraftContext, count: int, sampling: SamplingParams | None) -> Entry:
        begin = context.num_computed
        tokens = context.tokens[begin : begin + count]
        known = [token if token < self._vocab_size else 0 for token in tokens]
        state = None if self._draft.states is None else context.reserve_state(begin + count)
        return Entry(known, begin, context.block_table.pages, sampling, state=state)
