"""Runs Triton kernels on the CPU."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch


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
