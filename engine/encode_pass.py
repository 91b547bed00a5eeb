"""Takes inputs through an encoder, packed end to end without padding, a short piece at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.full_pass import piece_rows, stage_pieces
from engine.graph.backend import Backend, Capacity, Workspace
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.plan import StageKind
from engine.graph.program import Program
from engine.models.encoders.encoder import Encoder
from kvrelay.internal.checkpoint.task import Pooling
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

MAX_BATCH_INPUTS = 256
_BATCH_TILES = 2
_IDLE_WORKSPACES = 2  # one for bulk work, and one for the queries that overtake it

Outputs = NDArray[np.float32]  # [input, width]


class EncoderInput(NamedTuple):
    tokens: Sequence[int]
    token_types: Sequence[int] = ()  # empty if all are 0


class EncodePasses:
    """Runs batches. Several may be under way, each with activations of its own."""

    def __init__(
        self, encoder: Encoder, backend: Backend, pooling: Pooling, dtype: torch.dtype, threads: int
    ) -> None:
        """Attention's products are as exact as `dtype`."""
        self._encoder = encoder
        self._backend = backend
        self._pooling = pooling
        self._threads = threads
        # A larger batch is no faster. One input may be longer, and is then a batch by itself.
        self.batch_tokens = _BATCH_TILES * piece_rows(threads)
        self._no_cache = no_cache(backend.program, dtype)
        self._idle: list[Workspace] = []

    def run(self, inputs: Sequence[EncoderInput]) -> Iterator[Outputs | None]:
        """Yields None after each piece but the last, and then a row for each input."""
        batch = Batch([Entry(each.tokens, 0, [0], SamplingParams()) for each in inputs])
        if self._pooling == "cls":
            batch.sample_rows[:] = batch.starts[:-1]
        is_usual = len(batch) <= self.batch_tokens
        workspace = self._idle.pop() if is_usual and self._idle else self._workspace(len(batch))
        try:
            self._load(workspace, batch, inputs)
            yield from run_uncached(self._backend, workspace, batch, self._threads)
            yield workspace.view(self._backend.program.output)[: len(inputs)].numpy().copy()
        finally:
            if is_usual and len(self._idle) < _IDLE_WORKSPACES:
                self._idle.append(workspace)

    def run_whole(self, inputs: Sequence[EncoderInput]) -> Outputs:
        (outputs,) = (each for each in self.run(inputs) if each is not None)
        return outputs

    def _workspace(self, rows: int) -> Workspace:
        rows = max(rows, self.batch_tokens)
        tile_rows = piece_rows(self._threads)
        return self._backend.workspace(
            Capacity(rows, tile_rows, MAX_BATCH_INPUTS, MAX_BATCH_INPUTS)
        )

    def _load(self, workspace: Workspace, batch: Batch, inputs: Sequence[EncoderInput]) -> None:
        token_types = np.zeros(len(batch), np.int32)
        for start, each in zip(batch.starts, inputs, strict=False):
            token_types[start : start + len(each.token_types)] = each.token_types
        columns = self._encoder.inputs(batch, token_types)
        for value, ids in zip(self._backend.program.inputs, columns, strict=True):
            workspace.view(value).numpy()[: len(batch), 0] = ids
        workspace.load(batch, self._no_cache)


def no_cache(program: Program, dtype: torch.dtype) -> torch.Tensor:
    """Returns the KV cache of a program that keeps none. It gives the heads' shape and type."""
    return torch.empty((1, 1, program.kv_heads, 2, BLOCK_TOKENS, program.head_dim), dtype=dtype)


def run_uncached(
    backend: Backend, workspace: Workspace, batch: Batch, threads: int
) -> Iterator[None]:
    """Runs such a program over the batch that is loaded. It yields after each piece of its rows."""
    program = backend.program
    all_heads = range(program.kv_heads)
    longest = int(np.diff(batch.starts).max())
    tiles = [(rows, all_heads) for rows in _even_cuts(len(batch), piece_rows(threads))]
    for stage in backend.plan.stages:
        if stage.kind is StageKind.SAMPLES:
            workspace.run(stage.ops, range(len(batch)), all_heads)
            continue
        pieces = tiles
        if stage.kind is StageKind.ATTENTION:
            pieces = stage_pieces(stage, len(batch), longest, program, threads)
        for rows, heads in pieces:
            workspace.run(stage.ops, rows, heads)
            yield


def _even_cuts(count: int, most: int) -> list[range]:
    """Cuts rows into tiles of one size, since a small one would read every weight for few rows."""
    tiles = -(-count // most)
    bounds = (count * tile // tiles for tile in range(tiles + 1))
    return list(itertools.starmap(range, itertools.pairwise(bounds)))
