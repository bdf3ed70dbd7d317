"""OmegaConf's configurations. They are restored in place, with their interpolations.

An interpolation is stored as it was written, and never followed: a resolver may fetch a secret.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from torchcairn._native.constants import Form, Role, Trait
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, register
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.records import omegaconf_node

# Release 0.2.0 stored an interpolation resolved. This and the text that it was written as make the
# type name of such a value.
_WRITTEN_AS = "omegaconf "


def is_configuration(thing: object) -> bool:
    """Whether it is OmegaConf's. Reading such a mapping's entries would run resolvers."""
    library = sys.modules.get("omegaconf")
    return library is not None and bool(library.OmegaConf.is_config(thing))


def as_written(config: Any) -> Any:
    """As plain containers, with the text of each interpolation."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


@dataclass
class _Entry:
    written: Any


@register
class _Entries(Kind):
    types = (_Entry,)
    is_wrapper = True

    def build_like(self, saved: Saved) -> Any:
        if saved.vertex.type_name.startswith(_WRITTEN_AS):
            return saved.vertex.type_name.removeprefix(_WRITTEN_AS)
        return saved.build_like(saved.template.written)


@register
class Configurations(Kind):
    types = ("omegaconf.DictConfig", "omegaconf.ListConfig")

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        written = as_written(thing)
        if not written or not isinstance(written, dict) or set(map(type, written)) - {str, int}:
            refill = functools.partial(_refill, thing)
            vertex = walk.add_receiver(thing, written, key, refill)
            walk.vertices[vertex].traits |= Trait.IDENTITY
            return vertex
        vertex = walk.add_container(thing, Form.DICT, Trait.IDENTITY, role=Role.FIXED)
        for name, entry in written.items():
            put = functools.partial(_put, thing, name)
            if isinstance(entry, dict) and entry and set(map(type, entry)) <= {str, int}:
                child = walk.visit(thing[name], join(key, name), None)
            else:
                child = walk.add_receiver(None, entry, join(key, name), put)
                if walk.restoring and (target := walk.vertices[child].target):
                    walk.vertices[child].target = target._replace(template=_Entry(entry))
            walk.link(vertex, name, child)
        return vertex


def _unlocked(config: Any) -> Any:
    return sys.modules["omegaconf"].flag_override(config, ["readonly", "struct"], False)


def _put(config: Any, name: Any, value: Any) -> None:
    with _unlocked(config), _unlocked(omegaconf_node(config, name)):
        config[name] = value


def _refill(config: Any, saved: Any) -> None:
    with _unlocked(config):
        if hasattr(type(config), "keys"):
            for name in list(config):  # clear() would read each entry.
                del config[name]
            config.update(saved)
        else:
            config.clear()
            config.extend(saved)
