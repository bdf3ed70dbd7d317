"""What all public functions and classes have in common."""

from typing import Any

from torchcairn._native import tracing


def publish(things: list[Any]) -> None:
    """Keeps them out of compiled graphs, and has pickles use the public names of the classes."""
    tracing.keep_out_of_graphs(*things)
    for thing in things:
        if isinstance(thing, type):
            thing.__module__ = "torchcairn"
