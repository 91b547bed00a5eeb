"""The ops that read a matrix. Products of floats are left to the vendor's library."""

import torch
from torch import Tensor

from engine.backends.gpu.context import LaunchContext
from engine.backends.gpu.kernels import experts as expert_kernels
from engine.backends.gpu.kernels import matmul as matmul_kernels
from engine.backends.gpu.launches.grids import COLUMNS, over_columns, power_of_2, strided
from engine.backends.gpu.launches.rowwise import scale_add, silu_mul
from engine.backends.gpu.weights import LibraryInt4, Weight
from engine.weights.formats.precision import GROUP

_MATVEC_ROWS = 2  # up to here, unpacking codes for each row beats a `tl.dot` that is padded to 16


def embed(context: LaunchContext, out: Tensor, table: Weight) -> None:
    operands = (*strided(out), context.inputs["tokens"], *_held(table))
    over_columns(context, matmul_kernels.embed, out, *operands, table.inputs, table.bits)


def linear(
    context: LaunchContext,
    out: Tensor,
    x: Tensor,
    weight: Weight | LibraryInt4,
    bias: Tensor | None,
    residual: Tensor | None,
) -> None:
    x = _as_operand(context, x)
    if isinstance(weight, LibraryInt4):
        context.device.int4_matmul(out, x, *weight)
    elif not weight.bits:
        context.device.matmul(out, x, weight.data)
    else:
        multiply = _matvec if len(x) <= _MATVEC_ROWS else _matmul
        multiply(context, out, x, weight, bias=bias, residual=residual)
        return
    if bias is not None or residual is not None:
        scale_add(context, out, out, 1.0, residual, bias)


def route(context: LaunchContext, out: Tensor, logits: Tensor, count: int, normalize: bool) -> None:
    form = (logits.shape[1], count, normalize, power_of_2(logits.shape[1]))
    context.device.launch(
        expert_kernels.route, (len(out),), *strided(out, logits), *form, num_warps=1
    )


def experts(
    context: LaunchContext, out: Tensor, x: Tensor, routes: Tensor, gate_up: Weight, down: Weight
) -> None:
    """Runs each row's experts. A temporary has a row for each pair of a row and an expert."""
    rows = len(x)
    chosen = routes.shape[1] // 2  # experts for each row
    positions = context.inputs["positions"]
    lists = None
    if rows > _MATVEC_ROWS or not (gate_up.bits and down.bits):
        count = len(down.data) // down.outputs
        lists = (
            context.empty(count, rows, dtype=torch.int32),
            context.empty(count, dtype=torch.int32),
        )
        operands = (*lists, *strided(routes), positions, rows, chosen, COLUMNS)
        context.device.launch(expert_kernels.enlist, (count,), *operands)

    def multiply(x: Tensor, weight: Weight) -> Tensor:
        result = context.empty(rows * chosen, weight.outputs)
        if lists:
            _matmul(context, result, x, weight, lists=lists)
        else:
            _matvec(context, result, x, weight, routes=routes)
        return result

    hidden = context.empty(rows * chosen, down.inputs, dtype=context.dtype)
    silu_mul(context, hidden, *multiply(_as_operand(context, x), gate_up).chunk(2, 1))
    operands = (*strided(out), multiply(hidden, down), *strided(routes), positions)
    over_columns(context, expert_kernels.mix, out, *operands, out.shape[1], chosen)


def _held(weight: Weight) -> tuple[Tensor, Tensor | None, int]:
    """Returns a weight as kernels take it. The last item is the float32 2 ** bits, as bits."""
    return weight.data, weight.scaling, (127 + weight.bits) << 23


def _as_operand(context: LaunchContext, x: Tensor) -> Tensor:
    """Returns `x` contiguous and in the type of products. Most values are written so."""
    if x.dtype == context.dtype and x.is_contiguous():
        return x
    copy = context.empty(*x.shape, dtype=context.dtype)
    scale_add(context, copy, x, 1.0, None)
    return copy


def _matmul(
    context: LaunchContext,
    out: Tensor,
    x: Tensor,
    weight: Weight,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    lists: tuple[Tensor, Tensor] | None = None,
) -> None:
    count, rows = lists[0].shape if lists else (1, len(x))
    usual = -(-len(out) // count)  # rows for one matrix
    block_m = min(max(power_of_2(usual), 16), 64)
    tiles = -(-usual // block_m)
    # Narrow tiles while wide ones would leave cores idle.
    block_n = (
        64 if tiles * min(count, len(out)) * weight.outputs >= 128 * context.device.cores else 32
    )
    context.device.launch(
        matmul_kernels.matmul,
        (tiles, -(-weight.outputs // block_n), count),
        *strided(out, x, residual),
        bias,
        *_held(weight),
        *(lists or (None, None)),
        rows,
        *(len(out) // len(x), weight.outputs, weight.inputs, weight.bits, block_m, block_n),
        BLOCK_K=(128 if block_m == 64 else 256) // context.dtype.itemsize,
        num_stages=3,
    )


def _matvec(
    context: LaunchContext,
    out: Tensor,
    x: Tensor,
    weight: Weight,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    routes: Tensor | None = None,
) -> None:
    """Multiplies a few rows by codes.

    A program has 16 KiB of codes in flight: 8 loads of 16 bytes for each of 128 threads.
    """
    groups = min(power_of_2(-(-weight.inputs // GROUP)), 512 // weight.bits)
    block_n = min(4096 // (groups * weight.bits), 64)
    context.device.launch(
        matmul_kernels.matvec,
        (-(-weight.outputs // block_n) * len(out),),
        *strided(out, x, residual),
        bias,
        *_held(weight),
        *strided(routes),
        1 if routes is None else routes.shape[1] // 2,
        *(len(out) // len(x), weight.outputs, weight.inputs, weight.bits, block_n, groups),
        num_stages=1,
    )
