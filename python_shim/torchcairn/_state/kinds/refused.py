"""What no other kind takes."""

import sys
from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.keys import type_name_of
from torchcairn._state.kind import Kind, register
from torchcairn._state.walk import Assign, Walk


@register
class Refused(Kind):
    precedence = sys.maxsize

    def resembles(self, cls: type) -> bool:
        return True

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        raise refusal(thing, key)


def refusal(thing: object, key: str) -> UnsupportedError:
    advice = "Store its plain contents, or give it state_dict() and load_state_dict() methods"
    if isinstance(thing, type):
        advice = f"Pass an instance, such as {thing.__name__}()"
    elif isinstance(thing, torch.utils.data.DataLoader):
        advice = "Use torchdata's StatefulDataLoader, or store its position"
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r}: it is a {type_name_of(thing)}, or holds "
        f"something other than plain values, and nothing is pickled. {advice}"
    )
