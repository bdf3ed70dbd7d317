"""What the methods of a class assign, read from their bytecode. That tells state from settings."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

_SETTING_UP = ("__init__", "__setstate__", "load_state_dict")


class Writes(NamedTuple):
    attributes: frozenset[str]  # Those that are assigned after it is set up.
    new_attributes: frozenset[str]  # Of those, the ones that a new object does not have.
    new_items: frozenset[str]  # The same for `some_dict["name"] = ...`.


@functools.lru_cache(maxsize=256)
def writes_of(cls: type) -> Writes:
    """PyTorch's own classes do not count, since their state dicts are complete."""
    methods = [
        (name, inspect.unwrap(member).__code__)
        for base in cls.__mro__
        if not base.__module__.startswith("torch.")
        for name, member in vars(base).items()
        if inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))
    ]
    constructing = {"__init__"}
    while more := {it for name, code in methods if name in constructing for it in code.co_names}:
        if more <= constructing:
            break
        constructing |= more
    attributes, items = _assigned(code for name, code in methods if name not in _SETTING_UP)
    first = _assigned(code for name, code in methods if name in constructing)
    return Writes(attributes, attributes - first[0], items - first[1])


def _assigned(codes: Iterable[CodeType]) -> tuple[frozenset[str], frozenset[str]]:
    pairs = [pair for code in codes for pair in itertools.pairwise(dis.get_instructions(code))]
    attributes = (step.argval for _, step in pairs if step.opname == "STORE_ATTR")
    items = [name for name, step in pairs if step.opname == "STORE_SUBSCR"]
    items += [name for method, name in pairs if method.argval == "setdefault"]
    return frozenset(attributes), frozenset(it.argval for it in items if it.opname == "LOAD_CONST")
