"""Loads the native library."""

import os
from pathlib import Path

import torch

from torchcairn import _ops
from torchcairn._build import TORCH_VERSION

PATH = Path(__file__).parent / "lib" / "libtorchcairn.so"


def load() -> None:
    """Registers the ops and classes."""
    if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
        raise ImportError(
            f"torchcairn was built for torch {TORCH_VERSION}, but this is torch "
            f"{torch.__version__}. Build it again: pip install --no-cache-dir --no-deps "
            "--force-reinstall <torchcairn's directory or URL>"
        )
    torch.ops.load_library(os.fspath(PATH))  # type: ignore[no-untyped-call]
    _ops.register()
