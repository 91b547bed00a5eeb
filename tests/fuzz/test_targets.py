"""Runs each fuzz target on its seeds, which needs no atheris.

An input that has shown a fault is added to its target's seeds.
"""

import importlib

import pytest

from tests.fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds(name):
    target = importlib.import_module(f"tests.fuzz.{name}")
    assert target.SEEDS
    for seed in target.SEEDS:
        target.check(seed)
