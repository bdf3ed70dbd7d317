"""What all public functions and classes have in common."""

from typing import Any

from torchcairn._native.calls import call, run
from torchcairn._upstream import compiler


def publish(things: list[Any]) -> None:
    """Keeps them out of compiled graphs, and has pickles use the public names of the classes."""
    compiler.register_ops()
    compiler.keep_out_of_graphs(call, run, *things)
    for thing in things:
        if isinstance(thing, type):
            thing.__module__ = "torchcairn"
