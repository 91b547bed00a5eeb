import pytest

from tests.lora.adapters import KINDS, load_peft, train_adapter
from tests.support.models.checkpoints import load_oracle


@pytest.fixture(scope="package")
def folders(quick_model, tmp_path_factory):
    return {
        name: train_adapter(quick_model, tmp_path_factory.mktemp(name), seed=seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }


@pytest.fixture(scope="package")
def oracles(quick_model, folders):
    """By model name. The base model is first, so their order is that of the adapters' numbers."""
    adapted = {name: load_peft(quick_model, folder) for name, folder in folders.items()}
    return {"base": load_oracle(quick_model), **adapted}
