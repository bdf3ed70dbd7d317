"""What all composite tensors have in common."""

import functools
from typing import Any

import torch
from torch.nn import Parameter

from torchcairn._native.constants import Form, Role
from torchcairn._native.errors import MismatchError
from torchcairn._state.description import Ref, Target
from torchcairn._state.keys import type_name_of
from torchcairn._state.kinds.tensors import AnyTensor
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk


class CompositeKind(AnyTensor):
    """A restore makes a new tensor of the saved parts, and gives the live one its contents."""

    types: tuple[type | str, ...] = (torch.Tensor,)  # type: ignore[misc]
    forms = (Form.COMPOSITE,)

    def outline(self, walk: Walk, thing: Any) -> dict[str, Any]:
        """Plain values that the saved and the live one must share."""
        return {"dtype": thing.dtype, "shape": thing.shape}

    def parts(self, thing: Any) -> dict[str, Any]:
        raise NotImplementedError

    def assemble(self, saved: Saved, outline: dict[str, Any], parts: dict[str, Any]) -> Any:
        raise NotImplementedError

    def is_filled_in_place(self, thing: Any) -> bool:
        return False

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        outline, parts = self.outline(walk, thing), self.parts(thing)
        put = None if self.is_filled_in_place(thing) else functools.partial(overwrite, thing)
        return add_composite(
            walk, thing, self.name or type_name_of(thing), outline, parts, key, put
        )

    def build(self, saved: Saved) -> Any:
        parts = dict(saved.items())
        try:
            return self.assemble(saved, saved.vertex.value, parts)
        except KeyError as error:
            raise MismatchError(
                f"a {saved.vertex.type_name} needs its {error}. Select all of it or none"
            ) from None


def add_composite(  # noqa: PLR0917
    walk: Walk, thing: Any, name: str, outline: Any, parts: dict[str, Any], key: str, put: Assign
) -> Ref:
    """Without `put`, which takes a new tensor, the parts are filled in place."""
    role = Role.FIXED if put is None else Role.VARIABLE
    vertex = walk.remember(thing, walk.add_vertex(Form.COMPOSITE, 0, name, outline, role=role))
    walk.vertices[vertex].target = put and Target(thing, put, is_value=False)
    with walk.inside(state_dict=False):
        walk.visit_children(vertex, parts.items(), key, None)
    return vertex


def overwrite(live: Any, new: Any) -> None:
    """Gives `live` the contents of `new`. It stays the same object, so ties and optimizers hold."""
    if live.is_meta or live.is_nested or hasattr(live, "__tensor_flatten__"):
        is_parameter = isinstance(live, Parameter)
        twin = Parameter(new, live.requires_grad) if is_parameter else new.detach()
        vars(twin).update(vars(live) | vars(twin))
        torch.utils.swap_tensors(live, twin.requires_grad_(live.requires_grad))  # type: ignore[no-untyped-call]
    elif live.is_sparse or live.is_quantized:
        live.data = new.to(live.device)
    else:  # Assigning to the data of a compressed sparse tensor does nothing.
        with torch.no_grad():
            live.resize_as_sparse_(new).copy_(new)
