import pytest
from hypothesis import settings

from kvrelay.internal.checkpoint import Checkpoint
from tests.checkpoints import SMOLLM2, save_tiny_llama

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps packed weights out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVRELAY_CACHE_DIR", str(tmp_path_factory.mktemp("packed")))
        yield


@pytest.fixture(scope="session")
def smollm2():
    return Checkpoint.find(SMOLLM2, weights=True).folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
