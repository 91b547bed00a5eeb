"""LoRA on a card, in plain torch ops that a graph can capture.

All adapters' factors are stacked along the rank. Every row is multiplied by all of A, and keeps
only its own adapter's part of the result. So a step costs the same whichever adapters it has.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu.context import LaunchContext
from engine.graph.program import Lora
from engine.weights.lora import read_factors
from engine.weights.sources.source import Source


class StackedLora(NamedTuple):
    """The terms of all adapters that change the same columns of a linear."""

    columns: slice
    a: Tensor  # [total rank, inputs]
    b: Tensor  # [outputs, total rank]
    adapters: Tensor  # [total rank], the number of each one's adapter


def upload_lora(
    lora: Lora, source: Source, dtype: torch.dtype, device: torch.device
) -> list[StackedLora]:
    stacks = []
    for column in dict.fromkeys(term.column for term in lora.terms):
        terms = [term for term in lora.terms if term.column == column]
        a, b = zip(*(read_factors(source, term, dtype) for term in terms), strict=True)
        adapters = [term.adapter for term in terms for _ in range(term.rank)]
        stack = StackedLora(
            columns=slice(column, column + terms[0].outputs),
            a=torch.cat(a).to(device),
            b=torch.cat(b, 1).to(device),
            adapters=torch.tensor(adapters, dtype=torch.int32, device=device),
        )
        stacks.append(stack)
    return stacks


def add_lora(context: LaunchContext, y: Tensor, x: Tensor, lora: list[StackedLora]) -> None:
    row_adapters = context.inputs["adapters"][: len(x), None]
    x = x.to(context.dtype)
    for stack in lora:
        hidden = torch.where(row_adapters == stack.adapters, functional.linear(x, stack.a), 0)
        y[:, stack.columns].add_(functional.linear(hidden, stack.b))
