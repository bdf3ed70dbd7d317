"""For the rare torch.save file with classes that only torch.load knows, or the user has allowed."""

import argparse
import contextlib
import os
import pathlib
import threading
import types
import zipfile
from typing import Any

import torch

from torchcairn._native import classes
from torchcairn._native.calls import run
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.live import with_state

# Plain data that training scripts save, beyond what torch allows by itself.
_PLAIN: list[Any] = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, bytes, range]
_allowing = threading.Lock()


def load_with_torch(source: classes.Source, path: bytes) -> None:
    """If torch cannot do better, the file stays as C++ read it, whose errors name the keys."""
    try:
        state = _weights_only(os.fsdecode(path))
    except Exception:  # noqa: BLE001 - Unpickling can raise anything.
        return
    with contextlib.suppress(UnsupportedError):
        with_state(lambda live: run(source.take_loaded, live, path), state, restoring=False)


def _weights_only(path: str) -> Any:
    with _allowing:
        # Leaving the context removes its entries, so it must not have any of the user's.
        theirs = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([it for it in _PLAIN if it not in theirs]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
