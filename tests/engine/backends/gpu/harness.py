"""KVRELAY_TEST_DEVICE names the card to test on. Without it, any card that torch can use does, or
else the CPU stands in, with Triton's interpreter."""

import functools
import os

import pytest
import torch

from engine.backends.gpu.backend import GpuBackend
from engine.backends.reference.interpreter import Interpreter
from engine.graph.recorder import Ops
from engine.loading.self_check import disagreement
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import RandomWeights
from tests.support.gpu_stand_in.device import device_of

_FOUND = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()]
KIND = os.environ.get("KVRELAY_TEST_DEVICE") or [*_FOUND, "cpu"][0]
FLOAT32 = Precision("float32")
both_paths = pytest.mark.parametrize("kernels", ["triton", "torch"])
# For a test that takes Triton's interpreter long, and whose kernels the quick tier runs elsewhere.
both_paths_slow_triton = pytest.mark.parametrize(
    "kernels", [pytest.param("triton", marks=pytest.mark.slow), "torch"]
)
on_a_card = pytest.mark.skipif(KIND == "cpu", reason="needs a GPU")


@functools.cache
def device():
    return device_of(KIND)


def record(function, kv_heads=1, head_dim=16):
    ops = Ops(1, kv_heads, head_dim)
    return ops.finish(function(ops))


def backend(program, precision=FLOAT32, **options):
    return GpuBackend(program, RandomWeights(), precision, device(), **options)


def error(program, batches, precision=FLOAT32, kv_dtype=None, **options):
    """Of the worst row, against the reference."""
    expected = Interpreter(program, RandomWeights(), precision)
    kv_dtype = kv_dtype or DTYPES[precision.dtype]
    ours = backend(program, precision, **options)
    return disagreement(ours, device().torch, expected, batches, kv_dtype)
