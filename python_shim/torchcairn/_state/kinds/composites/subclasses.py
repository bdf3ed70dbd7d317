"""Subclasses that wrap other tensors and name them in __tensor_flatten__(), as torchao's do."""

import dataclasses
import enum
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.errors import MismatchError, UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.keys import type_name_of
from torchcairn._state.kind import register
from torchcairn._state.kinds.composites.base import CompositeKind
from torchcairn._state.kinds.tensors import is_wrapper_subclass
from torchcairn._state.known import Known, way_out
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk

# In a context as it is stored, a dict with this entry stands for an object. It names the class
# without its module, which libraries change.
_IS = "__is__"
_DEVICE = {_IS: "device"}


@register
class Subclasses(CompositeKind):
    def takes(self, thing: Any) -> bool:
        return is_wrapper_subclass(thing)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        try:
            return super().describe(walk, thing, key, assign)
        except _OpaqueError as error:
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: the context of this {type_name_of(thing)} holds a "
                f"{error}. Store the ordinary tensors inside it, or exclude it"
            ) from None

    def outline(self, walk: Walk, thing: Any) -> dict[str, Any]:
        walk.known.note(type(thing))
        context = _stored(thing.__tensor_flatten__()[1], walk.known)
        return {"class": type(thing).__name__, **super().outline(walk, thing), "context": context}

    def summary(self, thing: Any) -> str:
        """It is the same for two tensors if the parts of one fit the other."""
        parts = ", ".join(
            f"{name} {self.summary(it) if self.takes(it) else (it.dtype, list(it.shape))}"
            for name, it in self.parts(thing).items()
        )
        return f"{type(thing).__name__}({parts}, {_stored(thing.__tensor_flatten__()[1], Known())})"

    def parts(self, thing: Any) -> dict[str, Any]:
        return {name: getattr(thing, name) for name in thing.__tensor_flatten__()[0]}

    def children(self, thing: Any) -> dict[str, Any]:
        return self.parts(thing)

    def is_filled_in_place(self, thing: Any) -> bool:
        return not thing.is_meta

    def assemble(self, saved: Saved, outline: dict[str, Any], parts: dict[str, Any]) -> Any:
        try:
            return unflatten(saved, outline, parts)
        except MismatchError:
            if saved.is_for_restore:
                raise
            return parts


def unflatten(saved: Saved, outline: dict[str, Any], parts: dict[str, Any]) -> Any:
    if "context" not in outline:
        raise MismatchError("it was saved as shards, and needs a live DTensor on the same mesh")
    cls = _found(saved.vertex.type_name, saved.known)
    if not issubclass(cls, torch.Tensor) or not all(map(torch.is_tensor, parts.values())):
        raise MismatchError(way_out(saved.vertex.type_name))
    device = next(iter(parts.values())).device if parts else torch.device("cpu")
    context = _revived(outline["context"], saved.known, device)
    strides = torch.empty(outline["shape"], device="meta").stride()
    return cls.__tensor_unflatten__(parts, context, outline["shape"], strides)


class _OpaqueError(Exception):
    pass


def _stored(context: Any, known: Known) -> Any:  # noqa: PLR0911 - One for each sort.
    """As a plain value, without what says where and how the live tensor is used."""
    if isinstance(context, torch.device):
        return _DEVICE
    if isinstance(context, values.CODE_TYPES):
        known.note(context)
        return {_IS: context.__name__}
    if isinstance(context, enum.Enum):
        known.note(type(context))
        return {_IS: type(context).__name__, "member": context.name}
    if dataclasses.is_dataclass(context) or hasattr(context, "_fields"):
        known.note(type(context))
        names = getattr(context, "_fields", None) or [it.name for it in dataclasses.fields(context)]
        fields = {name: getattr(context, name) for name in names}
        return {_IS: type(context).__name__, "fields": _stored(fields, known)}
    if type(context) is dict:
        stored = {name: _stored(item, known) for name, item in context.items()}
        return stored | {"requires_grad": False} if "requires_grad" in stored else stored
    if type(context) in (list, tuple):
        return type(context)(_stored(item, known) for item in context)
    if not values.is_plain(context):
        raise _OpaqueError(type_name_of(context))
    return context


def _revived(stored: Any, known: Known, device: torch.device) -> Any:  # noqa: PLR0911
    if type(stored) in (list, tuple):
        return type(stored)(_revived(item, known, device) for item in stored)
    if type(stored) is not dict:
        return stored
    if _IS not in stored:
        return {name: _revived(item, known, device) for name, item in stored.items()}
    if stored == _DEVICE:
        return device
    cls = _found(stored[_IS], known)
    if "member" in stored:
        return cls[stored["member"]]
    if "fields" not in stored:
        return cls
    fields = _revived(stored["fields"], known, device)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    record = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _found(name: str, known: Known) -> Any:
    if (found := known.find(name, trusts_torch=True)) is None:
        raise MismatchError(way_out(name))
    return found
