import pytest
import torch


@pytest.fixture(autouse=True)
def one_torch_thread():
    """torch's threads would spin against the kernels' pool. Loading a model changes the count."""
    torch.set_num_threads(1)
