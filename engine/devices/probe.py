"""Tries a kind of device and prints a Probe as JSON, for a process that must not load torch."""

import json
import os
import sys
import time

import torch

from engine.devices.choice import Probe
from engine.devices.diagnosis import why_unusable

_LONG_SECONDS = 0.01


def probe(kind: str, cpu_threads: int) -> Probe:
    assert kind in ("cuda", "xpu")
    problem = why_unusable("cuda" if kind == "cuda" else "xpu")
    if problem:
        return Probe(problem)
    count = torch.get_device_module(kind).device_count()
    if not cpu_threads:
        return Probe(cards=count)
    torch.set_num_threads(cpu_threads)
    cpu = max(matmul_flops("cpu", dtype) for dtype in (torch.bfloat16, torch.float32))
    return Probe(None, count, matmul_flops(kind, torch.float16), cpu)


def matmul_flops(device: str, dtype: torch.dtype) -> float:
    """Measures a device's flops a second.

    Devices differ by thousands of times, so the product grows until it takes long enough to time.
    """
    size = 256
    seconds = _product_seconds(device, dtype, size)
    while seconds < _LONG_SECONDS and size < 8192:
        size *= 2
        seconds = _product_seconds(device, dtype, size)
    return size**3 / seconds


def _product_seconds(device: str, dtype: torch.dtype, size: int) -> float:
    rows, weight = (torch.randn(n, size, device=device).to(dtype) for n in (size // 2, size))

    def once() -> float:
        started = time.perf_counter()
        torch.nn.functional.linear(rows, weight)[0, 0].item()  # which waits for it
        return time.perf_counter() - started

    return min(once() for _ in range(4))


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # drivers print things
        json.dump(probe(sys.argv[1], int(sys.argv[2])), answer)
