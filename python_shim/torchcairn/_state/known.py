"""The classes and functions that a saved name may stand for. None is ever imported."""

import enum
import typing
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.values import Named, full_name

registered: dict[str, Any] = {}


def short_name(name: str) -> str:
    return name.rpartition(".")[2]


def way_out(name: str) -> str:
    return (
        f"a {name} was saved, but the live state has none to lend its class. Put one there, or "
        f"call torchcairn.register({short_name(name)})"
    )


class Known:
    """Those of the live state, the registered ones, and those that torch.load may build."""

    def __init__(self) -> None:
        self._live: dict[str, Any] = {}

    def note(self, code: Any) -> bool:
        """Says whether it is new."""
        is_new = full_name(code) not in self._live
        self._live.setdefault(full_name(code), code)
        return is_new

    def note_enums_in(self, value: Any) -> None:
        for leaf in values.leaves(value):
            if isinstance(leaf, enum.Enum):
                self.note(type(leaf))

    def note_annotation(self, annotation: Any) -> list[type]:
        """Returns the classes in it that are new."""
        found = [it for part in typing.get_args(annotation) for it in self.note_annotation(part)]
        is_class = isinstance(annotation, type) and typing.get_origin(annotation) is None
        return [*found, annotation] if is_class and self.note(annotation) else found

    def find(self, name: str, *, trusts_torch: bool = False) -> Any:
        """By its full name, or else by the last part of that, since classes move. Or None."""
        tables = [self._live, registered]
        if trusts_torch:
            safe = torch.serialization.get_safe_globals()
            tables.append({full_name(it): it for it in safe if isinstance(it, type)})
        for table in tables:
            if name in table:
                return table[name]
        for table in tables:
            alike = [it for other, it in table.items() if short_name(other) == short_name(name)]
            if len(alike) == 1:
                return alike[0]
        return None

    def supply(self, named: Named, cls: Any = None) -> Any:
        """What `named` stands for, or else `named` itself."""
        found = cls or self.find(named.name)
        if named.member is None:
            return named if found is None else found
        if not isinstance(found, enum.EnumMeta):
            return named
        if not named.member and issubclass(found, enum.Flag):
            return found(named.value)
        return found.__members__.get(named.member, named)
