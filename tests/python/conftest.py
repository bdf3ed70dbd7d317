import signal
import tempfile
from pathlib import Path

import pytest
import torch

# The tests run in parallel already.
torch.set_num_threads(1)
# A shell's background job ignores it, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def path(tmp_path):
    """Where a test's checkpoint goes."""
    return tmp_path / "checkpoint"


@pytest.fixture
def public_path():
    """The same, where another user can reach it: pytest's own folders are private."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory) / "checkpoint"
