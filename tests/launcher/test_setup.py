"""The Makefile's first steps, on machines that lack something."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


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
