"""Changes a step's logits in place. Nothing is read back, so a GPU is never waited for."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.graph.backend import Backend, Workspace
from engine.graph.batch import Batch
from engine.sampling.top_k import fast_topk

# Penalised logits stay within this, so that they are finite, and above a banned stop token's.
_LARGEST = 1e20


class Truncation(NamedTuple):
    """Which logits are high enough to keep."""

    top_k: int = 0
    gap: float = math.inf  # below the highest


class LogitsEdit(NamedTuple):
    """What happens to one row."""

    ids: NDArray[np.int64]  # [token]
    terms: NDArray[np.float32]  # [3, token], as in `Penalties.terms`
    allowed: NDArray[np.bool_] | None  # [vocabulary]
    truncation: Truncation

    def resized(self, vocab_size: int) -> "LogitsEdit":
        """Returns the edit for a model whose logits are padded to another width."""
        known = self.ids < vocab_size
        allowed = self.allowed
        if allowed is not None:
            allowed = np.pad(allowed[:vocab_size], (0, max(vocab_size - len(allowed), 0)))
        truncation = self.truncation._replace(top_k=min(self.truncation.top_k, vocab_size))
        return LogitsEdit(self.ids[known], self.terms[:, known], allowed, truncation)


@contextlib.contextmanager
def sampling_after(
    backend: Backend, workspace: Workspace, batch: Batch, kv: Tensor
) -> Iterator[None]:
    """Runs a batch up to its logits, which the block may edit, and then samples from them."""
    last = len(backend.program.instructions) - 1
    rows = range(len(batch))
    heads = range(backend.program.kv_heads)
    workspace.load(batch, kv)
    workspace.run(range(last), rows, heads)
    yield
    workspace.run(range(last, last + 1), rows, heads)


def apply_edits(logits: Tensor, edits: Sequence[LogitsEdit | None]) -> None:
    """Edits `logits`, which is [row, vocabulary], in place. Each row has an edit or None."""
    edited = {row: edit for row, edit in enumerate(edits) if edit}
    if any(len(edit.ids) for edit in edited.values()):
        _penalise(logits, edited)
    for row, edit in edited.items():
        if edit.allowed is not None:
            logits[row].masked_fill_(_to_device(logits, ~edit.allowed), -math.inf)
    start = 0
    # Most requests take the model's defaults, so most rows are truncated together.
    for truncation, run in itertools.groupby(
        edit.truncation if edit else Truncation() for edit in edits
    ):
        stop = start + len(list(run))
        _truncate(logits[start:stop], truncation)
        start = stop


def _penalise(logits: Tensor, edits: dict[int, LogitsEdit]) -> None:
    rows = np.repeat(list(edits), [len(edit.ids) for edit in edits.values()])
    ids = np.concatenate([edit.ids for edit in edits.values()])
    terms = np.concatenate([edit.terms for edit in edits.values()], 1)
    places = _to_device(logits, rows), _to_device(logits, ids)
    bias, divisor, cost = _to_device(logits, terms)
    x = logits[places] + bias
    logits[places] = torch.where(x > 0, x / divisor, x * divisor).clamp_(-_LARGEST, _LARGEST) - cost


def _truncate(logits: Tensor, keep: Truncation) -> None:
    if keep.top_k:
        values, ids = fast_topk(logits, keep.top_k)
        if keep.gap < math.inf:
            values.masked_fill_(values < values[:, :1] - keep.gap, -math.inf)
        logits.fill_(-math.inf).scatter_(1, ids, values)
    elif keep.gap < math.inf:
        logits.masked_fill_(logits < logits.amax(1, keepdim=True) - keep.gap, -math.inf)


def _to_device(logits: Tensor, array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(array).to(logits.device, non_blocking=True)
