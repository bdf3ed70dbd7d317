"""Marks for what later versions of PyTorch have dropped, and for what an installation may lack."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import torchcairn


def reads_old_files():
    torch.save([], file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == []
    except pickle.UnpicklingError:
        return False


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch cannot script")
needs_old_torch_files = pytest.mark.skipif(
    not reads_old_files(), reason="this PyTorch reads only zip files with weights_only"
)

# In the package, or in its companion.
REMOTE_DRIVER = next(
    Path(torchcairn.__file__).parents[1].glob("torchcairn*/lib/libtorchcairn_remote.so"), None
)
