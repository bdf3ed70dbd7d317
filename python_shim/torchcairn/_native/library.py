"""Loads the native library, which registers the ops and classes."""

import os
from pathlib import Path

import torch

from torchcairn._native.built_with import BINDING, TORCH_MINORS
from torchcairn._native.companion import point_to_remote_driver
from torchcairn._native.rebuilding import advice_for

PACKAGE = Path(__file__).parents[1]

_MINOR = ".".join(torch.__version__.split(".")[:2])
if _MINOR not in TORCH_MINORS:
    raise ImportError(
        f"this torchcairn was built for torch {', '.join(TORCH_MINORS)}, but this is torch "
        f"{torch.__version__}. {advice_for(_MINOR)}"
    )
# Not through the wheel's libtorchcairn.so, which has no way to raise an error.
torch.ops.load_library(os.fspath(PACKAGE / "lib" / BINDING.format(minor=_MINOR)))  # type: ignore[no-untyped-call]
point_to_remote_driver()

OPS = torch.ops.torchcairn
CLASSES = torch.classes.torchcairn
