"""Runs the kernel tests again on the testing build: sanitised, and with the software models."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/sanitized"


def output_of(*command, **variables):
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


@pytest.mark.timeout(1200)
def test_kernels_run_clean_under_address_sanitizer():
    settings = {
        "KVRELAY_TESTING": "ON",
        "nanobind_DIR": nanobind.cmake_dir(),
        "Python_EXECUTABLE": sys.executable,
    }
    output_of("cmake", "-B", BUILD, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items()))
    output_of("cmake", "--build", BUILD, "--parallel", str(len(os.sched_getaffinity(0))))
    (library,) = BUILD.glob("_native*.so")
    assert b"__asan_report_load" in library.read_bytes()

    # The C++ library is loaded first too, or the sanitizer cannot follow an exception.
    runtimes = [output_of("c++", f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so")]
    report = output_of(
        *(sys.executable, "-m", "pytest", "-p", "tests.engine.sanitized", "-xv", "--capture=sys"),
        *("tests/engine/test_kernels.py", "tests/engine/test_graph.py"),
        KVRELAY_TEST_LIBRARY=str(library),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python never frees much of what it allocates
    )
    for build in ("portable", "avx512_bf16_model", "amx_model"):
        assert f"test_attention[bfloat16-{build}] PASSED" in report
