from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import settings

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from tests.engine.backends.cpu import sanitized_build
from tests.support.checkpoints import SMOLLM2, save_tiny_llama

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def is_sanitized(item):
    return "sanitized_library" in item.fixturenames


def pytest_collection_modifyitems(items):
    items.sort(key=is_sanitized)  # last, so that its build has had the whole run


@pytest.fixture(scope="session", autouse=True)
def sanitized_building(request):
    with ThreadPoolExecutor(1) as pool:
        wanted = any(map(is_sanitized, request.session.items))
        yield pool.submit(sanitized_build.build) if wanted else None


@pytest.fixture
def sanitized_library(sanitized_building):
    return sanitized_building.result()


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
