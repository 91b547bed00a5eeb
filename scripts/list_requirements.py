"""Prints one of pyproject.toml's dependency groups, since pip before 25.1 cannot read them."""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    print(*project["dependency-groups"][sys.argv[1]], sep="\n")
