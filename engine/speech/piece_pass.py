"""Runs a program over all the rows of one piece of sound, a short tile of work at a time."""

from collections.abc import Generator, Sequence

from torch import Tensor

from engine.full_pass import piece_rows, stage_pieces
from engine.graph.backend import Backend, Capacity
from engine.graph.batch import Batch, Entry


class PiecePass:
    """It has one set of activations, so a run must end or be dropped before the next begins."""

    def __init__(self, backend: Backend, rows: int, threads: int) -> None:
        self.program = backend.program
        self._rows = rows
        self._workspace = backend.workspace(Capacity(rows, piece_rows(threads), 1, 0))
        self._tiles = [
            (stage.ops, tile, heads)
            for stage in backend.plan.stages
            for tile, heads in stage_pieces(stage, rows, rows, backend.program, threads)
        ]

    def run(
        self, inputs: Sequence[Tensor], kv: Tensor, table: Sequence[int] = (0,), columns: int = 1
    ) -> Generator[None, None, Tensor]:
        """Yields after each tile. It returns a view of the output, which the next run overwrites.

        An input's axes after the first are flattened into its row.
        """
        workspace = self._workspace
        for value, rows in zip(self.program.inputs, inputs, strict=True):
            workspace.view(value).view(rows.shape).copy_(rows)
        workspace.load(Batch([Entry([0] * self._rows, 0, table)], columns), kv)
        for ops, tile, heads in self._tiles:
            workspace.run(ops, tile, heads)
            yield
        return workspace.view(self.program.output)
