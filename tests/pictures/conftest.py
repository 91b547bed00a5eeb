import pytest

from tests.pictures.harness import Oracle, load_router_model, save_tiny_smolvlm


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    return save_tiny_smolvlm(tmp_path_factory.mktemp("tiny-smolvlm"))


@pytest.fixture(scope="session")
def oracle(tiny_smolvlm):
    return Oracle(tiny_smolvlm)


@pytest.fixture(scope="session")
def model(tiny_smolvlm):
    """What a router knows of it."""
    return load_router_model(tiny_smolvlm)
