"""Decodes many pieces in one batch, which they join and leave at any step."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from engine.graph.backend import Backend, Capacity
from engine.graph.batch import Batch, Entry
from engine.speech.cache import TABLE_COLUMNS, SlotShape, Table
from engine.speech.decoding import Decoding
from engine.speech.piece_pass import PiecePass
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS


class SpeechDecoder:
    def __init__(
        self,
        project: Backend,
        decode: Backend,
        slot_shape: SlotShape,
        slots: int,
        max_tokens: int,
        threads: int,
    ) -> None:
        self.slots = slots
        self.program = decode.program
        self._kv, self._free = slot_shape.allocate(slots)
        self._project = PiecePass(project, PIECE_POSITIONS, threads)
        self._max_rows = slots + max_tokens  # so there is always room for one prompt
        self._workspace = decode.workspace(Capacity(self._max_rows, self._max_rows, slots, slots))
        self._positions = self._workspace.view(self.program.inputs[0]).numpy()[:, 0]
        self._logits = self._workspace.view(self.program.output).numpy()
        self._running: dict[Decoding, Table] = {}

    @property
    def width(self) -> int:
        """Of the encoder's states."""
        return self._project.program.inputs[0].width

    def add(self, decoding: Decoding, states: Tensor) -> Iterator[None]:
        """Fills a free slot with cross-attention's KV, and yields after each tile of that work.

        The piece joins the batch at the end. Until then no other may be added, and dropping the
        iterator leaves no trace.
        """
        table = self._free[-1]
        yield from self._project.run([states], self._kv, table, TABLE_COLUMNS)
        self._free.remove(table)  # it is no longer the last if a piece has left meanwhile
        self._running[decoding] = table

    def remove(self, decoding: Decoding) -> None:
        """Frees a piece's slot, if it has one."""
        if table := self._running.pop(decoding, None):
            self._free.append(table)

    def step(self) -> None:
        """Draws a token for each piece. A finished one must be removed before the next step."""
        entries = self._schedule()
        batch = Batch(list(entries.values()), TABLE_COLUMNS)
        offsets = np.repeat(batch.firsts - batch.starts[:-1], np.diff(batch.starts))
        self._positions[: len(batch)] = np.arange(len(batch)) + offsets
        self._workspace.load(batch, self._kv)

        draw = len(self.program.instructions) - 1
        rows = range(len(batch))
        heads = range(self.program.kv_heads)
        self._workspace.run(range(draw), rows, heads)
        for decoding, logits in zip(entries, self._logits, strict=False):
            decoding.restrict(logits)
        self._workspace.run(range(draw, draw + 1), rows, heads)
        for decoding, token, logits in zip(entries, batch.sampled, self._logits, strict=False):
            decoding.accept(int(token), logits)

    def _schedule(self) -> dict[Decoding, Entry]:
        """Takes every piece, but for those whose prompts find no room in this step."""
        entries = {}
        spare_rows = self._max_rows - len(self._running)
        for decoding, table in self._running.items():
            entry = decoding.next_entry(table)
            if len(entry.tokens) - 1 <= spare_rows:
                spare_rows -= len(entry.tokens) - 1
                entries[decoding] = entry
        return entries
