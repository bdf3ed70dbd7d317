"""Plain values beyond None, bool, int, float, str and list, as a type name and simpler contents.

These are stored as they are taken apart here, so a change is a change of the format.
"""

import itertools
import pathlib
import sys
from collections.abc import Callable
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
}
# All that is stored as one value, apart from containers that may hold more than values.
LEAF_TYPES = frozenset({*SCALAR_TYPES, *_TAKE_APART}) - {tuple}


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it can be stored as one value."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return True
    if depth > 12:  # Also ends a cycle.
        return False
    if isinstance(value, dict):
        return all(is_plain(item, depth + 1) for item in itertools.chain(value, value.values()))
    if kind in (list, tuple, set, frozenset):
        return all(is_plain(item, depth + 1) for item in value)
    if _is_numpy(value):
        return not value.dtype.hasobject and value.dtype.fields is None
    return kind in _TAKE_APART


def take_apart(value: Any) -> tuple[str, object]:
    if type(value) in _TAKE_APART:
        name, contents_of = _TAKE_APART[type(value)]
        return name, contents_of(value)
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
}


def put_together(name: str, contents: object) -> object:
    if name not in _PUT_TOGETHER:
        raise VersionError(f"a saved value has the unknown type {name!r}. Upgrade torchcairn")
    try:
        return _PUT_TOGETHER[name](contents)
    except CheckpointError:
        raise
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise CorruptionError(f"a saved {name} is malformed: {error!r}") from None
