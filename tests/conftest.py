import os

import grpc
import pytest
from hypothesis import settings

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from tests.support.checkpoints import SMOLLM2, save_quick_llama, save_tiny_llama

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        # torch's threads spin while they wait for each other, on cores that other workers need.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps packed weights out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVRELAY_CACHE_DIR", str(tmp_path_factory.mktemp("packed")))
        yield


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
