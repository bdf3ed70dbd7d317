import pytest
import torch

# The tests run in parallel already.
torch.set_num_threads(1)


@pytest.fixture
def path(tmp_path):
    """Where a test's checkpoint goes."""
    return tmp_path / "checkpoint"
