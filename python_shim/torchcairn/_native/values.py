"""Plain values beyond None, bool, int, float, str and list, as a type name and simpler contents.

These are stored as they are taken apart here, so a change is a change of the format. A new type
needs a feature bit: see plugin/format/features.cc.
"""

import dataclasses
import datetime
import decimal
import enum
import itertools
import pathlib
import sys
import types
import uuid
import zoneinfo
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchcairn._native.errors import (
    CheckpointError,
    CorruptionError,
    UnsupportedError,
    VersionError,
)

SCALAR_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device}
)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def full_name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


@dataclasses.dataclass(frozen=True)
class Named:
    """A saved class, function or member of an enum, which only the program can supply."""

    name: str
    member: str | None = None  # Empty for a combination of flags.
    value: Any = dataclasses.field(default=None, hash=False)

    def stand_in(self) -> Any:
        if self.member is None:
            return self.name
        return self.member if self.value is None else self.value


class TensorKey(list[Any]):
    """A dict's key that is a tensor. plugin/graph/keyed.h says what it holds."""


def _clock(time: Any) -> list[object]:
    return [time.replace(tzinfo=None).isoformat(), time.fold, time.tzinfo]


def _timezone(zone: datetime.timezone) -> list[object]:
    return list(zone.__getinitargs__())  # type: ignore[attr-defined]


_TAKE_APART: dict[type, tuple[str, Callable[[Any], object]]] = {
    bytes: ("bytes", lambda data: data),
    bytearray: ("bytearray", lambda data: [bytes(data)]),
    int: ("int", hex),
    complex: ("complex", lambda number: [number.real, number.imag]),
    tuple: ("tuple", list),
    # Sorted, so that equal sets are stored alike on all ranks.
    set: ("set", lambda items: sorted(items, key=repr)),
    frozenset: ("frozenset", lambda items: sorted(items, key=repr)),
    range: ("range", lambda span: [span.start, span.stop, span.step]),
    torch.Size: ("torch.Size", list),
    torch.dtype: ("torch.dtype", dtype_name),
    torch.device: ("torch.device", str),
    pathlib.PosixPath: ("path", str),
    pathlib.PurePosixPath: ("pure path", str),
    datetime.date: ("date", datetime.date.isoformat),
    datetime.time: ("time", _clock),
    datetime.datetime: ("datetime", _clock),
    datetime.timedelta: ("timedelta", lambda span: [span.days, span.seconds, span.microseconds]),
    datetime.timezone: ("timezone", _timezone),
    zoneinfo.ZoneInfo: ("zone", lambda zone: zone.key),
    decimal.Decimal: ("decimal", str),
    uuid.UUID: ("uuid", str),
}
# All that is stored as one value, apart from containers that may hold more than values.
LEAF_TYPES = frozenset({*SCALAR_TYPES, *_TAKE_APART, enum.Enum}) - {tuple}
CODE_TYPES = (type, types.FunctionType, types.BuiltinFunctionType)


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))


def is_plain(value: Any) -> bool:
    """Whether it can be stored as one value."""
    return type(value) in SCALAR_TYPES or _is_plain(value, 0, set())


def _are_plain(container: Any, depth: int, passed: set[tuple[int, int]]) -> bool:
    """`passed` has the ids and depths of plain containers, which sharing may lead to many times."""
    if (id(container), depth) in passed:
        return True
    for items in (container, container.values()) if isinstance(container, dict) else (container,):
        are_scalars = set(map(type, items)) <= SCALAR_TYPES
        if not are_scalars and not all(_is_plain(it, depth + 1, passed) for it in items):
            return False
    passed.add((id(container), depth))
    return True


def _is_plain(value: Any, depth: int, passed: set[tuple[int, int]]) -> bool:  # noqa: PLR0911
    kind = type(value)
    if kind in SCALAR_TYPES:
        return True
    if depth > 12:  # Also ends a cycle.
        return False
    if isinstance(value, dict) or kind in (list, tuple, set, frozenset):
        return _are_plain(value, depth, passed)
    if _is_numpy(value):
        return not value.dtype.hasobject and value.dtype.fields is None
    if kind in (datetime.time, datetime.datetime):
        return is_plain(value.tzinfo)
    if kind is zoneinfo.ZoneInfo:
        return value.key is not None
    return kind in _TAKE_APART or isinstance(value, enum.Enum)


def leaves(value: Any) -> Iterator[Any]:
    """All in a plain value that is no container, keys included."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set, frozenset, TensorKey):
        yield from itertools.chain.from_iterable(map(leaves, value))
    else:
        yield value


def take_apart(value: Any) -> tuple[str, object]:
    if type(value) in _TAKE_APART:
        name, contents_of = _TAKE_APART[type(value)]
        return name, contents_of(value)
    if isinstance(value, enum.Enum):
        member = value.name if value.name in type(value).__members__ else ""
        return "enum", [
            full_name(type(value)),
            member,
            value.value if is_plain(value.value) else None,
        ]
    if isinstance(value, CODE_TYPES):
        return "code", full_name(value)
    if isinstance(value, dict):
        return "dict", list(itertools.chain.from_iterable(value.items()))
    if _is_numpy(value) and is_plain(value):
        whole = sys.modules["numpy"].asarray(value)
        name = "numpy.ndarray" if whole is value else "numpy.scalar"
        return name, [whole.dtype.str, list(whole.shape), whole.tobytes()]
    raise UnsupportedError(f"a {type(value).__qualname__} is not a plain value")


def dtype_named(name: str) -> torch.dtype:
    # Not getattr(), which would let a checkpoint make torch import its lazy submodules.
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise TypeError(name)
    return dtype


def _array(contents: list[Any]) -> Any:
    import numpy  # noqa: PLC0415

    dtype, shape, data = contents
    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _with_clock(cls: Any) -> Callable[[Any], object]:
    return lambda parts: cls.fromisoformat(parts[0]).replace(fold=parts[1], tzinfo=parts[2])


def _zone(key: str) -> object:
    try:
        return zoneinfo.ZoneInfo(key)
    except zoneinfo.ZoneInfoNotFoundError:
        raise UnsupportedError(
            f"this machine lacks the time zone {key!r}. Install tzdata"
        ) from None


_PUT_TOGETHER: dict[str, Callable[[Any], object]] = {
    "bytes": lambda data: b"" + data,
    "bytearray": lambda contents: bytearray(b"" + contents[0]),
    "int": lambda digits: int(digits, 16),
    "complex": lambda parts: complex(*parts),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "range": lambda parts: range(*parts),
    "dict": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    "torch.Size": torch.Size,
    "torch.dtype": dtype_named,
    "torch.device": torch.device,
    "path": pathlib.Path,
    "pure path": pathlib.PurePosixPath,
    "numpy.ndarray": _array,
    "numpy.scalar": lambda contents: _array(contents)[()],
    "enum": lambda parts: Named(*parts),
    "code": Named,
    "date": datetime.date.fromisoformat,
    "time": _with_clock(datetime.time),
    "datetime": _with_clock(datetime.datetime),
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "timezone": lambda parts: datetime.timezone(*parts),
    "zone": _zone,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "tensor key": TensorKey,
}


def put_together(name: str, contents: object) -> object:
    if name not in _PUT_TOGETHER:
        raise VersionError(f"a saved value has the unknown type {name!r}. Upgrade torchcairn")
    try:
        return _PUT_TOGETHER[name](contents)
    except CheckpointError:
        raise
    except (
        TypeError,
        ValueError,
        LookupError,
        RuntimeError,
        ArithmeticError,
        AttributeError,
    ) as error:
        raise CorruptionError(f"a saved {name} is malformed: {error!r}") from None
