"""As much of `torch.cuda` as Device uses, on the CPU, so that the GPU's path is tested without one.

Work is done at once, so this shows nothing about races or speed. But a graph replays the launches
that it recorded with the arguments that they had, as a real one does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from kvrelay.internal.host.cgroup import free_memory_bytes


class Stream:
    def record_event(self) -> "Stream":
        return self

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class CUDAGraph:
    def __init__(self) -> None:
        self.work: list[Callable[[], object]] = []

    def replay(self) -> None:
        for each in self.work:
            submit(each)


_capturing: list[CUDAGraph] = []
current_stream, stream, graph_pool_handle = Stream, contextlib.nullcontext, object


@contextlib.contextmanager
def graph(
    recording: CUDAGraph, pool: object, stream: Stream, capture_error_mode: str
) -> Iterator[None]:
    _capturing.append(recording)
    try:
        yield
    finally:
        _capturing.pop()


def submit(work: Callable[[], object]) -> None:
    if _capturing:
        _capturing[-1].work.append(work)
    else:
        with np.errstate(all="ignore"):  # masked lanes hold anything
            work()


def get_device_properties(index: int) -> SimpleNamespace:
    return SimpleNamespace(name="the CPU, standing in for a GPU", multi_processor_count=1)


def empty_cache() -> None:
    pass


def memory_reserved() -> int:
    return 0


def mem_get_info() -> tuple[int, int]:
    free = free_memory_bytes()
    return free, free


def int4_matmul(x: Tensor, codes: Tensor, group: int, scales: Tensor, zeros: Tensor) -> Tensor:
    steps = (codes[..., None] >> torch.arange(0, 32, 4) & 15).view(len(codes), -1, group)
    weight = (steps - zeros.T[..., None]) * scales.T[..., None].float()
    return (x.float() @ weight.flatten(1).T).to(x.dtype)


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs a Triton kernel. TRITON_INTERPRET would do only if set before anyone imports Triton."""
    with mock.patch.object(
        type(kernel), "__call__", lambda f, *a, **k: _interpreted(f.fn)(*a, **k)
    ):
        _interpreted(kernel.fn)[grid](*args, **options)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return _interpreter().InterpretedFunction(function)


@functools.cache
def _interpreter() -> Any:
    """Triton's, with a card's arithmetic.

    By itself it multiplies bfloat16 as integers, and rounds to bfloat16 and to fp8 wrongly.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot
    # The types that NumPy lacks, and the integers that the interpreter holds them in.
    lacking = {
        tl.bfloat16: (torch.bfloat16, torch.uint16),
        tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    }

    def widen(x: Any) -> Any:
        if x.dtype.scalar not in lacking:
            return x
        values = torch.from_numpy(x.data.copy()).view(lacking[x.dtype.scalar][0])
        return handle(values.float().numpy(), tl.float32)

    def cast(self: Any, x: Any, to: Any, rounding: Any = None) -> Any:
        if to.scalar not in lacking:
            return plain_cast(self, widen(x), to)
        dtype, holder = lacking[to.scalar]
        values = torch.from_numpy(widen(x).data.astype(np.float32))
        return handle(values.to(dtype).view(holder).numpy(), to.scalar)

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot = lambda self, a, b, *rest: plain_dot(self, widen(a), widen(b), *rest)
    return interpreter
