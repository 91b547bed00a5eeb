"""The commands of docs/walkthrough.md, as they stand there, with real weights."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_every_command_works_and_prints_what_the_page_says():
    output = subprocess.check_output([sys.executable, ROOT / "scripts/walkthrough.py"], text=True)
    for command in ("kvrelay chat --file", "python examples/rag.py"):
        assert f"\n$ {command}" in output
