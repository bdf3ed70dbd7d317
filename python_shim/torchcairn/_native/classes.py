"""The classes of ops/private. classes.pyi has their signatures."""

from typing import Any

from torchcairn._native.library import CLASSES


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    found = globals()[name] = getattr(CLASSES, f"_{name}")
    return found
