"""Loads the native library, which registers the ops and classes."""

import os
from pathlib import Path

import torch

from torchcairn._native.built_with import TORCH_VERSION

PACKAGE = Path(__file__).parents[1]

if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
    raise ImportError(
        f"torchcairn was built for torch {TORCH_VERSION}, but this is torch "
        f"{torch.__version__}. Build it again: pip install --no-cache-dir --no-deps "
        "--force-reinstall <torchcairn's directory or URL>"
    )
torch.ops.load_library(os.fspath(PACKAGE / "lib" / "libtorchcairn.so"))  # type: ignore[no-untyped-call]

OPS = torch.ops.torchcairn
CLASSES = torch.classes.torchcairn
