"""Lays adapters' weights out for the kernel in csrc/kernels/lora.h."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.cpu import _native
from engine.graph.program import LoraTerm
from engine.weights.lora import read_factors
from engine.weights.sources.source import Source

_PANEL = 16


def native_term(source: Source, term: LoraTerm, dtype: str) -> _native.LoraTerm:
    a, b = (_panels(factor) for factor in read_factors(source, term, getattr(torch, dtype)))
    return _native.LoraTerm(
        a.view(torch.uint8).numpy(),
        b.view(torch.uint8).numpy(),
        _native.Format[dtype],
        adapter=term.adapter,
        column=term.column,
        rank=term.rank,
        inputs=term.inputs,
        outputs=term.outputs,
    )


def _panels(matrix: Tensor) -> Tensor:
    """Reorders [outputs, inputs] as [panel, input, 16 outputs], which is read as one stream."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % _PANEL))
    return padded.reshape(-1, _PANEL, matrix.shape[1]).mT.contiguous().view(-1)
