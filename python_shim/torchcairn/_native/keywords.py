"""Checks keyword arguments against their types in C++.

PyTorch would convert instead: 1.9 to the count 1, and NaN to the flag True.
"""

import functools
import numbers
import os
from collections.abc import Mapping
from typing import Any

import torch

from torchcairn._native import library, wire  # noqa: F401 - The library has the schemas.
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._upstream.bindings import custom_class_schemas

_SIZES = ("memory_budget", "shard_size")


@functools.cache
def _declared_types() -> dict[str, Any]:
    """An argument's name has the same type in all of the private classes."""
    return {
        argument.name: argument.type
        for schema in custom_class_schemas()
        if schema.arguments and "torchcairn._" in str(schema.arguments[0].type)
        for argument in schema.arguments
    }


def checked(name: str, value: object) -> Any:
    try:
        return _converted(value, _declared_types()[name])
    except TypeError:
        wanted = "a number of bytes" if name in _SIZES else _text(_declared_types()[name])
        raise InvalidArgumentError(f"{name}: expected {wanted}, not {value!r}") from None


def _converted(value: Any, wanted: Any) -> Any:  # noqa: PLR0911 - One for each type.
    match wanted.kind(), value:
        case "OptionalType", _:
            return None if value is None else _converted(value, wanted.getElementType())
        case "BoolType", bool():
            return value
        case _, bool():
            raise TypeError
        case "IntType", numbers.Integral() if -(2**63) <= int(value) < 2**63:
            return int(value)
        case "FloatType", numbers.Real():
            return float(value)
        case "StringType", str():
            return wire.utf8(value)
        case "StringType", torch.dtype() | torch.device():
            return str(value).removeprefix("torch.")
        case "StringType", bytes() | os.PathLike():
            return os.fsencode(value)
        case "ListType", list():
            return [_converted(item, wanted.getElementType()) for item in value]
        case "DictType", Mapping():
            key, item = wanted.containedTypes()
            return {_converted(k, key): _converted(v, item) for k, v in value.items()}
    raise TypeError


def _text(wanted: Any) -> str:
    inner = wanted.getElementType() if wanted.kind() == "OptionalType" else wanted
    return str(inner.annotation_str).lower()
