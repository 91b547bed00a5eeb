"""What `make test-gpu` runs: the doctor, and the tests that can use a card."""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.gpu.setup import Row, Setup

_TESTS, _TRIAL_TESTS = (
    ["tests/mesh/test_gpu_decode.py", "tests/engine/backends/gpu"],
    ["tests/engine/backends/gpu/test_kv.py"],
)
_MOST_WORKERS = 10  # each holds about half a gigabyte of the card
_LONGEST_OUTPUT = 20_000


def measure(setup: Setup) -> Iterator[Row]:
    workers = min(max(len(os.sched_getaffinity(0)) * 2 // 3, 1), _MOST_WORKERS)
    options = ["-q", "--tb=short", f"--numprocesses={workers}", "--dist=worksteal"]
    kernels = ["--kernels=torch"] if setup.is_trial else []  # Triton's interpreter takes minutes
    commands = {
        "the doctor": ["launcher", "doctor", setup.device_flag(), *kernels],
        "the tests": ["pytest", *options, *(_TRIAL_TESTS if setup.is_trial else _TESTS)],
    }
    with ThreadPoolExecutor() as pool:
        yield from pool.map(partial(_run, setup), commands, commands.values())


def _run(setup: Setup, what: str, command: list[str]) -> Row:
    done = subprocess.run(
        [sys.executable, "-m", *command],
        env=os.environ | {"KVRELAY_TEST_DEVICE": setup.device, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return {"what": what, "met": not done.returncode, "output": done.stdout[-_LONGEST_OUTPUT:]}
