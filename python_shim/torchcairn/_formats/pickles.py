"""Unpickles without importing or calling anything that the pickle names.

A class or function that is not known to be plain gives inert objects, which only keep what they
are given.
"""

import argparse
import codecs
import collections
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchcairn._formats.plain_classes import NUMPY, PLAIN
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.keys import join


class Inert:
    def __init__(self, name: str, *arguments: Any) -> None:
        # A tensor's subclass is the argument of a function that says little.
        inner = (it.name for it in arguments if isinstance(it, _Maker) and it.is_unknown)
        self.name = next(inner, name) if name.startswith("torch._tensor.") else name
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: object) -> None:
        pass

    def __call__(self, *_: object) -> "Inert":
        return self

    def extend(self, *_: object) -> None:
        pass

    append = add = extend


class _Maker(type):
    """What a pickle gets for a class or a function, so that it cannot change the real one."""

    name: str
    is_unknown: bool


def _maker(name: str, make: Callable[..., Any], *, is_unknown: bool = False) -> _Maker:
    def new(_: type, *arguments: Any, **keywords: Any) -> Any:
        try:
            return Inert(name, *arguments) if is_unknown else make(*arguments, **keywords)
        except UnsupportedError:  # Such as the dtype of NumPy's objects.
            return Inert(name, *arguments)

    return _Maker("Maker", (), {"__new__": new, "name": name, "is_unknown": is_unknown})


def _named(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, tuple):
        return entry[1], entry[0]
    return f"{entry.__module__}.{entry.__name__}", entry


_CALLABLES: dict[str, Callable[..., Any]] = {
    **dict(map(_named, [*PLAIN, *NUMPY, set, complex, bytearray, torch.Size, torch.device])),
    **dict(map(_named, [collections.OrderedDict, collections.Counter])),
    "builtins.xrange": range,
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
}
_STORAGE_DTYPES = torch.storage._storage_type_to_dtype_map()


class Unpickler(pickle.Unpickler):
    def __init__(
        self, pickled: bytes, callables: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        super().__init__(io.BytesIO(pickled), encoding="utf-8")
        self._callables = {**_CALLABLES, **(callables or {})}
        self.unknown: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        """The class of a storage stands for its dtype."""
        dtype = _STORAGE_DTYPES.get(name, vars(torch).get(name))
        if module in ("torch", "torch.cuda") and isinstance(dtype, torch.dtype):
            return dtype
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name == "torch.storage.UntypedStorage":
            return torch.uint8
        if full_name in self._callables:
            return _maker(full_name, self._callables[full_name])
        self.unknown.add(full_name)
        return _maker(full_name, Inert, is_unknown=True)


def _first_inert(thing: Any) -> Any:
    """In what is a plain value, or a key, only as a whole."""
    if isinstance(thing, Inert | _Maker):
        return thing
    if isinstance(thing, tuple | set | frozenset):
        return next(filter(None, map(_first_inert, thing)), None)
    return getattr(thing, "inert", None)


def with_stand_ins(state: Any) -> tuple[Any, dict[str, str]]:
    """Puts a text in the place of each inert object, and says why by key."""
    reasons: dict[str, str] = {}
    seen: set[int] = set()

    def replaced(thing: Any, key: str) -> Any:
        if isinstance(thing, tuple) and not isinstance(thing, torch.Size):
            return tuple(replaced(it, join(key, place)) for place, it in enumerate(thing))
        is_namespace = isinstance(thing, argparse.Namespace | types.SimpleNamespace)
        inner = vars(thing) if is_namespace else thing
        if inert := _first_inert(tuple(inner) if isinstance(inner, dict) else thing):
            reasons[key] = f"it holds a pickled {inert.name!r}, and unpickling that could run code"
            return f"<unreadable {inert.name}>"
        if isinstance(inner, dict | list) and id(inner) not in seen:
            seen.add(id(inner))
            for name in list(inner) if isinstance(inner, dict) else range(len(inner)):
                inner[name] = replaced(inner[name], join(key, name))
        return thing

    return replaced(state, ""), reasons
