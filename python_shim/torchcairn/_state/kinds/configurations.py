"""OmegaConf's configurations. They are restored in place, with their interpolations."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from torchcairn._native import values
from torchcairn._native.constants import Form, Trait
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.plain import add_value
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk

# An entry is stored resolved, for those who read it without OmegaConf. This and the text that it
# was written as make its type name.
_WRITTEN_AS = "omegaconf "


@dataclass
class _Entry:
    written: Any


@register
class _Entries(Kind):
    types = (_Entry,)
    is_wrapper = True

    def build_like(self, saved: Saved) -> Any:
        if saved.node.type_name.startswith(_WRITTEN_AS):
            return saved.node.type_name.removeprefix(_WRITTEN_AS)
        return saved.build_like(saved.template.written)


@register
class Configurations(Kind):
    types = ("omegaconf.DictConfig", "omegaconf.ListConfig")

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        library = sys.modules["omegaconf"]
        written = library.OmegaConf.to_container(thing, resolve=False)
        if not written or not isinstance(written, dict) or set(map(type, written)) - {str, int}:
            refill = functools.partial(_refill, thing)
            node = walk.add_receiver(thing, written, key, refill)
            walk.nodes[node].traits |= Trait.IDENTITY
            return node
        node = walk.add_container(thing, Form.DICT, Trait.FIXED | Trait.IDENTITY)
        for name, entry in written.items():
            put = functools.partial(_put, thing, name)
            if isinstance(entry, dict) and entry and set(map(type, entry)) <= {str, int}:
                child = walk.visit(thing[name], join(key, name), None)
            else:
                child = walk.add_receiver(None, entry, join(key, name), put)
                if walk.restoring and (target := walk.nodes[child].target):
                    walk.nodes[child].target = target._replace(template=_Entry(entry))
                elif library.OmegaConf.is_interpolation(thing, name):
                    child = add_value(walk, _resolved(thing, name, entry), None)
                    walk.nodes[child].type_name = _WRITTEN_AS + entry
            walk.link(node, name, child)
        return node


def _resolved(config: Any, name: Any, written: str) -> Any:
    library = sys.modules["omegaconf"]
    try:
        value = config[name]
        is_nested = library.OmegaConf.is_config(value)
        value = library.OmegaConf.to_container(value, resolve=True) if is_nested else value
    except library.errors.OmegaConfBaseException:
        return written
    return value if values.is_plain(value) else written


def _unlocked(config: Any) -> Any:
    return sys.modules["omegaconf"].flag_override(config, ["readonly", "struct"], False)


def _put(config: Any, name: Any, value: Any) -> None:
    node = config._get_node(name)
    with _unlocked(config), _unlocked(node):
        config[name] = value


def _refill(config: Any, saved: Any) -> None:
    with _unlocked(config):
        add = config.update if hasattr(type(config), "keys") else config.extend
        config.clear()
        add(saved)
