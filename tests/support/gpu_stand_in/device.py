"""A Device that computes on the CPU, and the way to put it in place of a card."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from engine.backends.gpu.device import Device
from tests.support.gpu_stand_in import cuda_api
from tests.support.gpu_stand_in.triton_interpreter import interpret


class StandIn(Device):
    def __init__(self, kind: str = "cuda") -> None:
        """Whatever `kind` is asked for, its own is "cpu", which is where its tensors lie."""
        super().__init__("cpu", cuda_api)

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        cuda_api.submit(lambda: interpret(kernel, grid, *args, **options))

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        cuda_api.submit(lambda: torch.mm(x.float(), weight.float().T, out=out))

    def pack_int4(self, pairs: Tensor) -> Tensor:
        return pairs.view(torch.int32)

    def int4_matmul(
        self, out: Tensor, x: Tensor, codes: Tensor, group: int, scales: Tensor, zeros: Tensor
    ) -> None:
        def multiply() -> None:
            steps = (codes[..., None] >> torch.arange(0, 32, 4) & 15).view(len(codes), -1, group)
            weight = (steps - zeros.T[..., None]) * scales.T[..., None].float()
            out.copy_((x.float() @ weight.flatten(1).T).to(x.dtype))

        cuda_api.submit(multiply)


def device_of(kind: str) -> Device:
    """Opens a card, or the stand-in if `kind` is "cpu"."""
    return StandIn() if kind == "cpu" else Device(kind)


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Makes this process's loader take the stand-in for any card.

    The start-up check is left out: it is slow in the interpreter, and has tests of its own.
    """
    with mock.patch.multiple(
        "engine.loading.targets.gpu",
        Device=StandIn,
        why_unusable=lambda kind: None,
        first_fault=lambda *args: None,
    ):
        yield
