"""The interpreter runs much that the compiler refuses, so every kernel is also compiled."""

import ast
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from engine.backends.gpu import kernels
from tests.engine.backends.gpu.harness import KIND
from tests.support.paths import ROOT

# Between them they have every kernel. The script has more, for a change to a kernel.
CASES = ["int4 experts", "head 256"]
ARC_SHARED_BYTES = 64 << 10  # less than any CUDA card that has bfloat16
SOURCES = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
OFFLINE_XPU = KIND != "xpu" and any(metadata.distributions(name="triton-xpu"))


def compile_every_kernel(card):
    command = [sys.executable, "-m", "tests.engine.backends.gpu.compile_kernels", card, *CASES]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]

    assert {each["name"] for each in compiled} == set(re.findall(r"^def ([a-z]\w+)", SOURCES, re.M))
    assert [each for each in compiled if each["shared"] > ARC_SHARED_BYTES] == []
    return compiled


def products_use_matrix_units(compiled):
    return all(e["uses_matrix_units"] for e in compiled if e["name"] in ("attend", "matmul"))


@pytest.mark.slow
@pytest.mark.skipif(KIND == "xpu" or OFFLINE_XPU, reason="Intel's Triton replaces NVIDIA's")
def test_every_kernel_compiles_for_an_h100_within_an_arcs_shared_memory():
    assert products_use_matrix_units(compile_every_kernel("h100"))


@pytest.mark.skipif(not OFFLINE_XPU, reason="see `make test-xpu-compile`")
def test_every_kernel_compiles_for_an_a_series_arc_which_has_no_float64():
    assert [each for each in compile_every_kernel("arc-a") if each["uses_float64"]] == []


@pytest.mark.skipif(not OFFLINE_XPU, reason="see `make test-xpu-compile`")
def test_every_kernel_compiles_for_a_b_series_arc():
    assert products_use_matrix_units(compile_every_kernel("arc-b"))


def test_no_kernel_calls_itself():
    """The tested Triton allows it, but torch 2.8's does not."""
    functions = [node for node in ast.parse(SOURCES).body if isinstance(node, ast.FunctionDef)]
    calls = [(f.name, node) for f in functions for node in ast.walk(f) if type(node) is ast.Call]
    assert calls
    assert [name for name, call in calls if ast.unparse(call.func) == name] == []
