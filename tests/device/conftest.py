import pytest
import torch

from accelerator import set_number

torch.set_num_threads(1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture(autouse=True)
def _slow_device():
    """Each job starts late, in microseconds, so that a missing wait shows."""
    set_number("delay", 3000)
    yield
    set_number("delay", 0)
