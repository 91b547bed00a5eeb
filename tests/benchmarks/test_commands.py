"""Every benchmark starts. They run too long for more than that."""

import runpy
import sys

import pytest

from benchmarks import GROUPS
from tests.support.paths import ROOT

FOLDER = ROOT / "benchmarks"
MODULES = [path.stem for folder in (FOLDER, *GROUPS) for path in folder.glob("[a-z]*.py")]
PACKAGES = [path.parent.name for path in FOLDER.glob("*/__main__.py")]


# Other benchmarks import dummy_model, which is harmless here.
@pytest.mark.filterwarnings("ignore:.* found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("name", sorted(MODULES + PACKAGES))
def test_a_benchmark_prints_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    assert ended.value.code == 0
    assert capsys.readouterr().out.startswith("usage:")
