"""The oracle of the answers that come through a store."""

import functools

import pytest

from tests.mesh.tiny import assert_agrees
from tests.support.models.checkpoints import load_oracle


@pytest.fixture(scope="module")
def check(quick_model):
    return functools.partial(assert_agrees, load_oracle(quick_model))
