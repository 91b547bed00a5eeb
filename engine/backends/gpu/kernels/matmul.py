"""The kernels that read a matrix: floats if BITS is 0, or else codes as weights.py lays them out.

A matrix may be a stack, with one for each expert. `bias` and `residual` may be None.
"""

import triton
import triton.language as tl

from engine.weights.formats import precision

_GROUP = tl.constexpr(precision.GROUP)


@triton.jit
def _code_plus(
    words: tl.tensor, base: tl.tensor,
    SLOT: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """2 ** BITS + a code, made by writing the code into the top of that float's mantissa.

    Converting an integer would run at an eighth of the rate, and bound the whole matmul. `base` is
    that float's bits. As an argument it has a register, so mask and merge are one instruction.
    """
    TOP: tl.constexpr = 23 - BITS
    LEFT: tl.constexpr = TOP - SLOT * BITS
    moved = words << LEFT if LEFT >= 0 else words >> -LEFT
    return ((moved & (((1 << BITS) - 1) << TOP)) | base).to(tl.float32, bitcast=True)


@triton.jit
def _groups(
    data: tl.tensor, scaling: tl.tensor, rows: tl.tensor, groups: tl.tensor,
    INPUTS: tl.constexpr, BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Words [row, group, word], and the scales and offsets [row, group] for `_code_plus`."""
    COUNT: tl.constexpr = (INPUTS + _GROUP - 1) // _GROUP
    at, inside = rows[:, None] * COUNT + groups[None, :], (groups < COUNT)[None, :]
    words = data + at[:, :, None] * BITS + tl.arange(0, BITS)[None, None, :]
    words, pair = tl.load(words, inside[:, :, None], 0), tl.load(scaling + at, inside, 0)
    scale = pair.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    offset = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return words, scale, offset - scale * (1 << BITS)


@triton.jit
def _two_slots(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, base: tl.tensor,
    SLOT: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights in a slot of a word's lower half, and in the same of its upper, on a new axis."""
    scale, offset = scale[:, :, None], offset[:, :, None]
    lower = _code_plus(words, base, SLOT, BITS) * scale + offset
    return tl.join(lower, _code_plus(words, base, SLOT + 16 // BITS, BITS) * scale + offset)


@triton.jit
def _four_slots(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, base: tl.tensor,
    SLOT: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights in the same slot of each byte, on two new axes. Joins keep a word in one thread.

    Recursion would be shorter, but the Triton of torch 2.8 cannot compile it.
    """
    even = _two_slots(words, scale, offset, base, SLOT, BITS)
    return tl.join(even, _two_slots(words, scale, offset, base, SLOT + 8 // BITS, BITS))


@triton.jit
def _weights(
    data: tl.tensor, scaling: tl.tensor, base: tl.tensor, rows: tl.tensor, start: tl.tensor,
    INPUTS: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, BLOCK_K] of a matrix, from input `start` on."""
    if BITS == 0:
        k = start + tl.arange(0, BLOCK_K)
        tile = tl.load(data + rows[:, None] * INPUTS + k[None, :], (k < INPUTS)[None, :], 0.0)
    else:
        groups = start // _GROUP + tl.arange(0, BLOCK_K // _GROUP)
        words, scale, offset = _groups(data, scaling, rows, groups, INPUTS, BITS)
        tile = _four_slots(words, scale, offset, base, 0, BITS)
        if BITS == 4:
            tile = tl.join(tile, _four_slots(words, scale, offset, base, 1, BITS))
        tile = tl.reshape(tile, [ROWS, BLOCK_K // _GROUP, BITS, 32 // BITS])
        tile = tl.reshape(tl.permute(tile, 0, 1, 3, 2), [ROWS, BLOCK_K])
    return tile


@triton.jit
def embed(
    out: tl.tensor, out_stride: tl.tensor, tokens: tl.tensor, data: tl.tensor, scaling: tl.tensor,
    base: tl.tensor,
    INPUTS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, columns."""
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64)
    values = _weights(data, scaling, base, token, start, INPUTS, BITS, 1, BLOCK)
    i = (start + tl.arange(0, BLOCK))[None, :]
    tl.store(out + row * out_stride + i, values.to(tl.float32), i < INPUTS)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor,
    residual_stride: tl.tensor, bias: tl.tensor, data: tl.tensor, scaling: tl.tensor,
    base: tl.tensor, members: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    FAN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, outputs, expert. Products are in x's type.

    With `members` [expert, rows], an expert computes the first `counts[expert]` rows of `out` that
    are listed for it. Row r of `out` is made from row r // FAN of `x`.
    """
    expert, count = tl.program_id(2).to(tl.int64), rows
    if members is not None:
        count = tl.load(counts + expert)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = expert * OUTPUTS + tl.minimum(n, OUTPUTS - 1)
    for first in range(tl.program_id(0) * BLOCK_M, count, tl.num_programs(0) * BLOCK_M):
        m = first + tl.arange(0, BLOCK_M)
        real = m < count
        if members is not None:
            m = tl.load(members + expert * rows + m, real, 0)
        row = m.to(tl.int64)[:, None]
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            k = (start + tl.arange(0, BLOCK_K))[None, :]
            a = tl.load(x + row // FAN * x_stride + k, real[:, None] & (k < INPUTS), 0.0)
            b = _weights(data, scaling, base, weight_rows, start, INPUTS, BITS, BLOCK_N, BLOCK_K)
            total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
        inside = real[:, None] & (n < OUTPUTS)[None, :]
        if bias is not None:
            total += tl.load(bias + n, n < OUTPUTS)[None, :]
        if residual is not None:
            total += tl.load(residual + row * residual_stride + n[None, :], inside)
        tl.store(out + row * out_stride + n[None, :], total, inside)


@triton.jit
def matvec(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor,
    residual_stride: tl.tensor, bias: tl.tensor, data: tl.tensor, scaling: tl.tensor,
    base: tl.tensor, routes: tl.tensor, routes_stride: tl.tensor,
    CHOSEN: tl.constexpr, FAN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Codes times one row, at three instructions a weight. Grid: outputs and row of `out`.

    A thread holds 16 bytes of codes for each of BLOCK_N outputs, and the inputs that they meet.
    With `routes`, which have CHOSEN experts a row, row r of `out` is by the r-th expert in them.
    """
    # The rows that share some codes run together, so that all but one find them in cache.
    rows = tl.num_programs(0) // tl.cdiv(OUTPUTS, BLOCK_N)
    row = (tl.program_id(0) % rows).to(tl.int64)
    n = tl.program_id(0) // rows * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = tl.minimum(n, OUTPUTS - 1).to(tl.int64)
    if routes is not None:
        expert = tl.load(routes + row // CHOSEN * routes_stride + row % CHOSEN)
        weight_rows += expert.to(tl.int64) * OUTPUTS
    x += row // FAN * x_stride
    word = tl.arange(0, BITS)[None, None, :]
    total = tl.zeros([BLOCK_N, BLOCK_GROUPS], tl.float32)
    for start in range(0, (INPUTS + _GROUP - 1) // _GROUP, BLOCK_GROUPS):
        g = start + tl.arange(0, BLOCK_GROUPS)
        words, scale, offset = _groups(data, scaling, weight_rows, g, INPUTS, BITS)
        products = tl.zeros([BLOCK_N, BLOCK_GROUPS, BITS], tl.float32)
        inputs = tl.zeros([1, BLOCK_GROUPS, BITS], tl.float32)
        for slot in tl.static_range(32 // BITS):
            k = g[None, :, None] * _GROUP + slot * BITS + word
            a = tl.load(x + k, k < INPUTS, 0.0).to(tl.float32)
            products += _code_plus(words, base, slot, BITS) * a
            inputs += a
        total += tl.sum(products, 2) * scale + tl.sum(inputs, 2) * offset
    values = tl.sum(total, 1)
    if bias is not None:
        values += tl.load(bias + n, n < OUTPUTS)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + n, n < OUTPUTS)
    tl.store(out + row * out_stride + n, values, n < OUTPUTS)
