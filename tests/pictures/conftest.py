import pytest

from tests.pictures.harness import Oracle, save_tiny_smolvlm


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    return save_tiny_smolvlm(tmp_path_factory.mktemp("tiny-smolvlm"))


@pytest.fixture(scope="session")
def oracle(tiny_smolvlm):
    return Oracle(tiny_smolvlm)
