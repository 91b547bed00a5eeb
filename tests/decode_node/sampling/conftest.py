import pytest

from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.grammar.compiler import Grammars
from tests.decode_node.sampling.harness import decode_node


@pytest.fixture(scope="session")
def grammars(tiny_model):
    return Grammars(Checkpoint(tiny_model))


@pytest.fixture(scope="session")
def engine(tiny_model):
    return load_model(
        EngineSettings(model=str(tiny_model), dtype="float32", max_model_len=400, pin_threads=False)
    )


@pytest.fixture
async def node(engine, grammars):
    async with decode_node(engine, grammars) as node:
        yield node
