import os
import shutil

import grpc
import pytest
from huggingface_hub import constants
from hypothesis import settings

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from tests.support.models.checkpoints import SMOLLM2, save_quick_llama, save_tiny_llama

MOST_CACHE_BYTES = 1 << 30

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        # torch's threads spin while they wait for each other, on cores that other workers need.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Stands in for ~/.cache, and gives the weight cache's folder. Only downloads are shared.

    Settings that a test makes itself read no flag's variable, so the default has to move too.
    """
    root = tmp_path_factory.mktemp("user-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(root))
        patch.setenv("KVRELAY_CACHE_DIR", str(root / "kvrelay"))
        patch.setenv("TRITON_CACHE_DIR", str(root / "triton"))
        yield root / "kvrelay"


@pytest.fixture(scope="module", autouse=True)
def bounded_cache(private_cache):
    """Empties the weight cache after a file of tests, if it has grown large."""
    yield
    if sum(path.stat().st_size for path in private_cache.glob("*")) > MOST_CACHE_BYTES:
        shutil.rmtree(private_cache)


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    """Even beside a GPU. The tests that are for one name it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVRELAY_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session", autouse=True)
def idle_channel():
    """Closing the last channel would shut gRPC's threads down, with the GIL held and no timeout."""
    return grpc.insecure_channel("127.0.0.1:1")  # it never connects


@pytest.fixture(scope="session")
def smollm2():
    return Checkpoint.find(SMOLLM2, weights=True).folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    """For tests that start servers. Its token ids end at QUICK_VOCABULARY."""
    return save_quick_llama(tmp_path_factory.mktemp("quick-llama"))
