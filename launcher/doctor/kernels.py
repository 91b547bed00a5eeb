"""Each kernel against the reference, in each format."""

from collections.abc import Iterator

import torch

from engine.backends.gpu.paged_kv import FP8
from engine.graph.ops import HeadShape
from engine.loading.kernel_sets import GpuKernels, KernelSet
from engine.loading.self_check import check_kernels
from engine.weights.formats.precision import Precision
from launcher.doctor.report import Row

_LARGE_PRODUCT = (2048, 2048)
_LONGEST_FAILURE = 300  # a compiler's error quotes its source, and ends with the reason


def report_kernels(kernels: KernelSet, head_dim: int) -> Iterator[Row]:
    """Yields a summary of each format, and a row for each case that fails."""
    product = _LARGE_PRODUCT if kernels.memory.type != "cpu" else None
    for name, precision, kv_dtype in _formats(kernels):
        checks = list(check_kernels(kernels, precision, HeadShape(head_dim), kv_dtype, product))
        allowed = f"allowed {kernels.tolerance(precision):.0e}"
        if passed := [check for check in checks if check.passed]:
            worst = max(passed, key=lambda check: check.error)
            errors = f"Worst error {worst.error:.1e} ({worst.name}), {allowed}"
            yield Row(name, f"{len(passed)} of {len(checks)} agree. {errors}")
        for check in checks:
            if not check.passed:
                reason = check.failure or f"error {check.error:.1e}, {allowed}"
                # A model that needs a missing kernel is served by plain torch.
                text = f"{check.name}: {reason[-_LONGEST_FAILURE:]}"
                yield Row(name, text, "warning" if check.missing else "PROBLEM")


def _formats(kernels: KernelSet) -> Iterator[tuple[str, Precision, torch.dtype | None]]:
    """Yields each format's name, its precision, and the type of its KV if that is another."""
    dtypes = ["bfloat16", "float16", "float32"]
    if isinstance(kernels, GpuKernels) and not kernels.device.has_bfloat16:
        dtypes.remove("bfloat16")
    yield from ((dtype, Precision(dtype), None) for dtype in dtypes)
    for bits in ("int8", "int4"):
        yield bits, Precision(dtypes[0], bits), None
        if not isinstance(kernels, GpuKernels):
            yield f"rotated {bits}", Precision(dtypes[0], bits).on_cpu(), None
    if isinstance(kernels, GpuKernels):
        yield "fp8 KV", Precision(dtypes[0]), FP8
    else:
        yield "int8 KV", Precision(dtypes[0]), torch.int8
