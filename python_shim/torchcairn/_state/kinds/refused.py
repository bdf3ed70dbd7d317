"""What no other kind takes."""

import inspect
import sys
from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.keys import type_name_of
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.records.styles import has_only_attributes
from torchcairn._state.walk import Assign, Walk


@register
class Refused(Kind):
    precedence = sys.maxsize

    def resembles(self, cls: type) -> bool:
        return True

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        raise refusal(thing, key)


def refusal(thing: object, key: str) -> UnsupportedError:
    name = type(thing).__name__
    advice = f"Store its plain contents, exclude it, or call torchcairn.register({name}, ...)"
    if isinstance(thing, type):
        advice = f"Pass an instance, such as {thing.__name__}()"
    elif inspect.ismethod(thing) and thing.__name__ == "state_dict":
        advice = "Pass the object itself, not its state_dict method"
    elif callable(thing) and hasattr(thing, "__qualname__"):
        advice = "Store its name, or exclude it"
    elif isinstance(thing, torch.utils.data.DataLoader):
        advice = "Use torchdata's StatefulDataLoader, or store its position"
    elif has_only_attributes(type(thing)):
        advice = (
            f"Call torchcairn.register({name}) to have it saved by its attributes, give it "
            "state_dict() and load_state_dict() methods, or exclude it"
        )
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r}: it is a {type_name_of(thing)}, or holds "
        f"something other than plain values, and nothing is pickled. {advice}"
    )
