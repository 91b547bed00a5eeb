"""The ops that treat each row alone and have no matrix. The grid's first axis is the row."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor,
    eps: tl.tensor,
    RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, run."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns = tl.program_id(1) * RUN + i
    values = tl.load(x + row * x_stride + columns, i < RUN, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / RUN + eps)
    values = values * scale * tl.load(weight + i, i < RUN, 0.0)
    tl.store(out + row * out_stride + columns, values, i < RUN)


@triton.jit
def scale_add(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor,
    residual_stride: tl.tensor, bias: tl.tensor, factor: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, columns. `out` may be `x`, and `residual` and `bias` None."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width).to(tl.float32) * factor
    if bias is not None:
        values += tl.load(bias + i, i < width)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + i, i < width)
    tl.store(out + row * out_stride + i, values, i < width)


@triton.jit
def gated(
    out: tl.tensor, out_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, up: tl.tensor,
    up_stride: tl.tensor, width: tl.tensor,
    GELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, columns."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + row * gate_stride + i, i < width)
    z = g
    if GELU:  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        z = 1.5957691216057308 * (g + 0.044715 * g * g * g)
    values = g * tl.sigmoid(z) * tl.load(up + row * up_stride + i, i < width)
    tl.store(out + row * out_stride + i, values, i < width)


@triton.jit
def gather_rows(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row of `out`, columns."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(rows + row).to(tl.int64)
    values = tl.load(x + source * x_stride + i, i < width)
    tl.store(out + row * out_stride + i, values, i < width)


@triton.jit
def rope_angles(
    out: tl.tensor, out_stride: tl.tensor, positions: tl.tensor, frequencies: tl.tensor,
    magnitude: tl.tensor,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + i, i < PAIRS, 0.0)
    tl.store(out + row * out_stride + i, tl.cos(angles) * magnitude, i < PAIRS)
    tl.store(out + row * out_stride + PAIRS + i, tl.sin(angles) * magnitude, i < PAIRS)


@triton.jit
def rope(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, angles: tl.tensor,
    angles_stride: tl.tensor, width: tl.tensor,
    DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, columns. Each channel fetches its partner."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channel = i % DIM
    if INTERLEAVED:
        leads, pair, distance = channel % 2 == 0, channel // 2, 1
    else:
        leads, pair, distance = channel < PAIRS, channel % PAIRS, PAIRS
    turned = (i < width) & (channel < 2 * PAIRS)
    cos = tl.load(angles + row * angles_stride + pair, turned, 1.0)
    sin = tl.load(angles + row * angles_stride + PAIRS + pair, turned, 0.0)
    own = tl.load(x + row * x_stride + i, i < width)
    partner = tl.load(x + row * x_stride + tl.where(leads, i + distance, i - distance), turned, 0.0)
    values = own * cos + partner * tl.where(leads, -sin, sin)
    tl.store(out + row * out_stride + i, values, i < width)
