"""Each kernel against the reference, in each format."""

from collections.abc import Iterator
from functools import partial

import torch

from engine.kv.on_device import FP8
from engine.loading.gpu_check import TOLERANCES, check_backend
from engine.weights.formats.precision import Precision
from launcher.doctor.report import Row
from launcher.doctor.target import OnCpu, OnGpu

_LARGE_PRODUCT = (2048, 2048)
# The CPU's quantised kernels also round their inputs to int8, which costs a row up to 4%.
_INT8_INPUTS = 0.05
_LONGEST_FAILURE = 300  # a compiler's error quotes its source, and ends with the reason


def check_target(target: OnCpu | OnGpu, head_dim: int) -> Iterator[Row]:
    product = _LARGE_PRODUCT if target.memory.type != "cpu" else None
    for name, precision, kv_dtype in _formats(target):
        rounds_inputs = precision.quantization and isinstance(target, OnCpu)
        tolerance = _INT8_INPUTS if rounds_inputs else TOLERANCES[precision.dtype]
        load = partial(target.load, precision=precision)
        checks = list(
            check_backend(load, target.memory, precision, tolerance, head_dim, kv_dtype, product)
        )
        if passed := [check for check in checks if check.passed]:
            worst = max(passed, key=lambda check: check.error)
            errors = f"Worst error {worst.error:.1e} ({worst.name}), allowed {tolerance:.0e}"
            yield Row(name, f"{len(passed)} of {len(checks)} agree. {errors}")
        for check in checks:
            if not check.passed:
                reason = check.failure or f"error {check.error:.1e}, allowed {tolerance:.0e}"
                yield Row(name, f"{check.name}: {reason[-_LONGEST_FAILURE:]}", "PROBLEM")


def _formats(target: OnCpu | OnGpu) -> Iterator[tuple[str, Precision, torch.dtype | None]]:
    """Each one's name, its precision, and the type of its KV if that is another."""
    dtypes = ["bfloat16", "float16", "float32"]
    if isinstance(target, OnGpu) and not target.device.has_bfloat16:
        dtypes.remove("bfloat16")
    yield from ((dtype, Precision(dtype), None) for dtype in dtypes)
    yield from ((bits, Precision(dtypes[0], bits), None) for bits in ("int8", "int4"))
    if isinstance(target, OnGpu):
        yield "fp8 KV", Precision(dtypes[0]), FP8
