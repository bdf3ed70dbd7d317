"""What all public functions and classes have in common."""

import sys
import types
from typing import Any

from torchcairn._native import tracing
from torchcairn._state.kinds.generators import GlobalGenerators

# Pickles from version 0.1.0 look for the classes here.
_FORMER_MODULES = ("_checkpoint", "_converting", "_loading", "_restoring", "_wrappers")


def publish(things: list[Any]) -> None:
    """Keeps them out of compiled graphs, and has pickles use the public names of the classes."""
    tracing.keep_out_of_graphs(*things)
    classes = {it.__name__: it for it in things if isinstance(it, type)}
    for cls in classes.values():
        cls.__module__ = "torchcairn"
    for name in _FORMER_MODULES:
        former = sys.modules[f"torchcairn.{name}"] = types.ModuleType(f"torchcairn.{name}")
        vars(former).update(classes, GlobalGenerators=GlobalGenerators)
