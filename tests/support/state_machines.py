"""Runs Hypothesis's state machines: a short seeded run in the quick tier, and a long one."""

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

short_and_long = pytest.mark.parametrize(
    "examples", [20, pytest.param(100, marks=pytest.mark.slow)]
)


def run_machine(machine, examples):
    limits = settings(max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(machine, settings=limits)
