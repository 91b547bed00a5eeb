"""Runs the kernel tests again on the testing build: sanitised, and with the software models."""

import faulthandler
import os
import subprocess
import sys
import sysconfig

import nanobind
import pytest

from engine.backends.cpu import _native
from tests.support.paths import ROOT

BUILD = ROOT / "build/sanitized"
MODELS = ["avx512_bf16_model", "amx_model"]
KERNEL_TESTS = ["kernels", "linear", "attention", "experts", "sample_kernel", "graph"]
KERNEL_TESTS += ["encoder_kernels", "recurrent"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def output_of(*command, **variables):
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


@pytest.fixture(scope="module")
def library():
    """Compiles the builds that this CPU can run, at low priority, since other tests have clocks."""
    faulthandler.cancel_dump_traceback_later()  # pytest's last resort would fire before our timeout
    settings = {
        "KVRELAY_TESTING": "ON",
        "KVRELAY_TESTED_BUILDS": ";".join([*_native.builds(), *MODELS]),
        "nanobind_DIR": nanobind.cmake_dir(),
        "Python_EXECUTABLE": sys.executable,
    }
    cmake = ("nice", "-n", "10", "cmake")
    output_of(*cmake, "-B", BUILD, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items()))
    output_of(*cmake, "--build", BUILD, "--parallel", str(len(os.sched_getaffinity(0))))
    [library] = BUILD.glob("_native*.so")
    return library


def test_kernels_run_clean_under_address_sanitizer(library):
    assert b"__asan_report_load" in library.read_bytes()

    # The C++ library is loaded first too, or the sanitizer cannot follow an exception.
    runtimes = [output_of("c++", f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so")]
    command = [sys.executable, "-m", "pytest", "-xv", "--capture=sys"]
    command += ["-p", "tests.engine.backends.cpu.sanitized"]
    command += [f"tests/engine/backends/cpu/test_{name}.py" for name in KERNEL_TESTS]
    report = output_of(
        *command,
        KVRELAY_TEST_LIBRARY=str(library),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python never frees much of what it allocates
    )
    for build in (*_native.builds(), *MODELS):
        assert f"test_attention[bfloat16-{build}] PASSED" in report
