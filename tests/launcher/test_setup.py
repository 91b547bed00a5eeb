"""The Makefile's first steps, on machines that lack something."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("lacking", "message"),
    [
        ("sys.version_info = type('V', (tuple,), dict(major=3, minor=10))((3, 10))", "python3.10"),
        ("sys.modules['ensurepip'] = None", "venv module"),
        ("sysconfig.get_path = lambda name: '/missing'", "headers"),
        ("os.environ['PATH'] = '/missing'", "No C++ compiler"),
    ],
)
def test_the_toolchain_check_says_what_is_lacking(lacking, message):
    program = f"import check_toolchain, os, sys, sysconfig; {lacking}; check_toolchain.main()"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT / "scripts",
        env={},
        capture_output=True,
        text=True,
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


def test_make_stops_before_it_sets_anything_up(tmp_path):
    command = ["make", "install", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}"]
    environment = {"PATH": os.environ["PATH"], "CXX": "missing-c++"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert result.stderr.startswith("No C++ compiler (missing-c++)")
    assert not (tmp_path / "venv").exists()


def test_every_dependency_has_a_tested_version_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    tested = {canonicalize_name(name): version for name, version in pins}
    groups = [project["project"]["dependencies"], project["build-system"]["requires"]]
    for group in [*groups, *project["dependency-groups"].values()]:
        for requirement in map(Requirement, group):
            assert tested[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize(
    ("version", "requires", "installs"),
    [
        ("2.13.0+cpu", "sympy", True),
        ("2.13.0", "sympy", True),  # as on Arm
        ("2.13.0", "triton==3.7.1", False),
        ("2.13.0+xpu", "triton-xpu==3.7.1", False),
    ],
)
def test_triton_is_installed_only_beside_a_torch_without_one(tmp_path, version, requires, installs):
    (info := tmp_path / "torch-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: torch\nVersion: {version}\nRequires-Dist: {requires}\n")
    (tmp_path / "pip.py").write_text("import sys; print(*sys.argv[1:])")
    command = [sys.executable, ROOT / "scripts/install_triton.py"]
    asked = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}, text=True)
    assert asked.endswith("constraints.txt triton\n") if installs else not asked


def test_no_dependency_would_replace_a_gpus_triton():
    assert "triton==" in (ROOT / "constraints.txt").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for group in [project["project"]["dependencies"], *project["dependency-groups"].values()]:
        assert "triton" not in [Requirement(each).name for each in group]
