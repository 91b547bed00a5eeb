"""Compiles the testing build of the kernels, at low priority, while other tests run."""

import os
import subprocess
import sys
import sysconfig

import nanobind

from tests.support.paths import ROOT

BUILD = ROOT / "build/sanitized"


def output_of(*command, **variables):
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


def build():
    settings = {
        "KVRELAY_TESTING": "ON",
        "nanobind_DIR": nanobind.cmake_dir(),
        "Python_EXECUTABLE": sys.executable,
    }
    cmake = ("nice", "-n", "19", "cmake")
    output_of(*cmake, "-B", BUILD, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items()))
    output_of(*cmake, "--build", BUILD, "--parallel", str(len(os.sched_getaffinity(0))))
    (library,) = BUILD.glob("_native*.so")
    return library
