"""Runs the kernel tests again on the testing build: sanitised, and with the software models."""

import sys

import pytest

from tests.engine.backends.cpu.sanitized_build import output_of


@pytest.mark.timeout(1200)
def test_kernels_run_clean_under_address_sanitizer(sanitized_library):
    assert b"__asan_report_load" in sanitized_library.read_bytes()

    # The C++ library is loaded first too, or the sanitizer cannot follow an exception.
    runtimes = [output_of("c++", f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so")]
    report = output_of(
        *(
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "tests.engine.backends.cpu.sanitized",
            "-xv",
            "--capture=sys",
        ),
        *(
            f"tests/engine/backends/cpu/test_{n}.py"
            for n in ("kernels", "experts", "sample_kernel", "graph")
        ),
        KVRELAY_TEST_LIBRARY=str(sanitized_library),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python never frees much of what it allocates
    )
    for build in ("portable", "avx512_bf16_model", "amx_model"):
        assert f"test_attention[bfloat16-{build}] PASSED" in report
