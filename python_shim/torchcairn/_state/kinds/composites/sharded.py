"""A wrapper subclass inside a DTensor.

If each of its parts is cut as the whole is, it is stored as a subclass of DTensors, and restores on
any mesh. Otherwise only the subclass knows how its parts make a whole, so each rank stores its own.
"""

import functools
from typing import Any

import torch

from torchcairn._native.constants import Form, TypeName
from torchcairn._native.errors import MismatchError
from torchcairn._state.description import Ref
from torchcairn._state.keys import type_name_of
from torchcairn._state.kinds.composites.base import add_composite, overwrite
from torchcairn._state.kinds.composites.subclasses import Subclasses, unflatten
from torchcairn._state.kinds.per_rank import PerRank
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Walk
from torchcairn._upstream.tensors import dtensor_like, local_of, replicated_like

_SHARD = "shard"


def describe_sharded(walk: Walk, thing: Any, key: str) -> Ref:
    local, kind = local_of(thing), Subclasses()
    parts = kind.parts(local)
    if all(_is_cut_alike(part, local.shape, thing) for part in parts.values()):
        outline = kind.outline(walk, local) | {"shape": thing.shape}
        parts = {name: _as_dtensor(part.detach(), thing) for name, part in parts.items()}
    else:
        outline = {"dtype": thing.dtype, "shape": thing.shape, "layout": _layout_of(thing)}
        parts = {_SHARD: PerRank(local)}
    put = functools.partial(overwrite, thing) if local.is_meta else None
    vertex = add_composite(walk, thing, type_name_of(local), outline, parts, key, put)
    if "layout" in outline:
        walk.vertices[walk.vertices[vertex].children[0]].type_name = TypeName.SHARDS
    return vertex


def build_sharded(saved: Saved) -> Any:
    """Like `saved.template`, which is a DTensor."""
    model, outline = saved.template, saved.vertex.value
    if saved.vertex.form != Form.COMPOSITE or outline.get("shape") != model.shape:
        return NotImplemented
    parts = dict(saved.items())
    if outline.get("layout") == _layout_of(model) and hasattr(parts.get(_SHARD), "shape"):
        return _wrapped(parts[_SHARD], model, model.shape)
    if "context" not in outline or not all(
        _is_cut_alike(part, model.shape, model) for part in parts.values()
    ):
        raise MismatchError(
            f"a {saved.vertex.type_name} was saved on {outline.get('layout', 'one rank')}, and its "
            f"parts cannot be cut anew for {_layout_of(model)}. Restore it on the mesh that saved "
            "it, or exclude it"
        )
    shards = {name: _shard_of(part, model) for name, part in parts.items()}
    local = unflatten(saved, outline | {"shape": local_of(model).shape}, shards)
    return _wrapped(local, model, model.shape)


def _layout_of(thing: Any) -> str:
    return f"{list(thing.placements)} over {thing.device_mesh.mesh.tolist()}"


def _cut_axes(thing: Any) -> set[int]:
    return {it.dim for it in thing.placements if not it.is_replicate()}


def _is_cut_alike(part: Any, shape: Any, model: Any) -> bool:
    return all(part.ndim == len(shape) and part.shape[it] == shape[it] for it in _cut_axes(model))


def _wrapped(local: Any, model: Any, shape: Any) -> Any:
    strides = torch.empty(shape, device="meta").stride()
    return dtensor_like(model, local, model.placements, shape, strides)


def _as_dtensor(part: Any, model: Any) -> Any:
    cut = _cut_axes(model)
    shape = [model.shape[axis] if axis in cut else size for axis, size in enumerate(part.shape)]
    return _wrapped(part, model, torch.Size(shape))


def _shard_of(part: Any, model: Any) -> Any:
    """`part` is whole, or a DTensor. No bytes travel."""
    if not isinstance(part, type(model)):
        part = replicated_like(model, part)
    return part.redistribute(model.device_mesh, model.placements).to_local()
