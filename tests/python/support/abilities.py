"""Marks for what later versions of PyTorch have dropped."""

import io
import pickle

import pytest
import torch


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
