"""Says in one line what this machine lacks to build kvrelay. Older Pythons must parse this file."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

OLDEST_PYTHON = (3, 11)


def main() -> None:
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"kvrelay needs Python 3.11 or later, not {python}. Try: make PYTHON=python3.12")
    if sys.platform != "linux":
        sys.exit("kvrelay runs on Linux only.")
    if not importlib.util.find_spec("ensurepip"):
        sys.exit(f"Python's venv module is missing. On Debian or Ubuntu: apt install {python}-venv")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(f"Python's headers are missing. On Debian or Ubuntu: apt install {python}-dev")
    compilers = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        sys.exit(f"No C++ compiler ({', '.join(compilers)}). On Debian or Ubuntu: apt install g++")


if __name__ == "__main__":
    main()
