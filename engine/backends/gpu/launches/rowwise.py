"""The ops that treat each row alone and have no matrix."""

from torch import Tensor

from engine.backends.gpu.context import LaunchContext
from engine.backends.gpu.kernels import rowwise
from engine.backends.gpu.kernels import sample as sample_kernels
from engine.backends.gpu.launches.grids import over_columns, power_of_2, strided


def rms_norm(context: LaunchContext, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    run = len(weight)
    block = power_of_2(run)
    grid = (len(x), x.shape[1] // run)
    warps = min(max(block // 512, 1), 8)
    operands = (*strided(out, x), weight, float(eps))
    context.device.launch(rowwise.rms_norm, grid, *operands, run, block, num_warps=warps)


def scale_add(
    context: LaunchContext,
    out: Tensor,
    x: Tensor,
    factor: float,
    residual: Tensor | None,
    bias: Tensor | None = None,
) -> None:
    operands = (*strided(out, x, residual), bias, factor, out.shape[1])
    over_columns(context, rowwise.scale_add, out, *operands)


def silu_mul(context: LaunchContext, out: Tensor, gate: Tensor, up: Tensor) -> None:
    over_columns(context, rowwise.gated, out, *strided(out, gate, up), out.shape[1], False)


def gelu_mul(context: LaunchContext, out: Tensor, gate: Tensor, up: Tensor) -> None:
    over_columns(context, rowwise.gated, out, *strided(out, gate, up), out.shape[1], True)


def rope_angles(context: LaunchContext, out: Tensor, frequencies: Tensor, magnitude: float) -> None:
    operands = (*strided(out), context.inputs["rope_positions"], frequencies, float(magnitude))
    pairs = len(frequencies)
    context.device.launch(rowwise.rope_angles, (len(out),), *operands, pairs, power_of_2(pairs))


def rope(
    context: LaunchContext, out: Tensor, x: Tensor, angles: Tensor, interleaved: bool, head_dim: int
) -> None:
    form = (head_dim, angles.shape[1] // 2, interleaved)
    over_columns(context, rowwise.rope, out, *strided(out, x, angles), out.shape[1], *form)


def sample_rows(context: LaunchContext, out: Tensor, x: Tensor) -> None:
    operands = (*strided(out, x), context.inputs["sample_rows"], out.shape[1])
    over_columns(context, rowwise.gather_rows, out, *operands)


def sample(context: LaunchContext, out: Tensor, logits: Tensor) -> None:
    draws = (context.inputs[name] for name in ("temperatures", "top_ps", "noise_keys"))
    operands = (out, *strided(logits), *draws, logits.shape[1])
    block = min(power_of_2(logits.shape[1]), 8192)
    context.device.launch(sample_kernels.sample, (len(out),), *operands, block, num_warps=16)
