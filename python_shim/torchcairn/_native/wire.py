"""Users' plain values and keys to bytes and back. ops/private/wire.h describes the bytes."""

import ctypes
import io
import struct
from array import array
from collections.abc import Callable
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.constants import Limit
from torchcairn._native.errors import UnsupportedError
from torchcairn._native.sizes import check_values

_COUNTED = struct.Struct("<cQ").pack
_INTEGER = struct.Struct("<cq").pack
_DOUBLE = struct.Struct("<cd").pack
_UNPACK_INTEGER = struct.Struct("<q").unpack_from
_UNPACK_DOUBLE = struct.Struct("<d").unpack_from

_Supply = Callable[[values.Named], object]


def encode(value: object) -> bytes:
    """Raises UnsupportedError for anything but plain values, lists and dicts, and for too many."""
    check_values([value], "the metadata")
    return encode_unchecked(value)


def encode_unchecked(value: object) -> bytes:
    """For what is not stored as one value, and so has other limits."""
    out = io.BytesIO()
    _write(out, value)
    return out.getvalue()


def _check_length(out: io.BytesIO) -> None:
    if out.tell() > 2 * Limit.PLAIN_BYTES:  # Numbers may shrink when they are stored.
        raise UnsupportedError(
            f"the keys and plain values take more than {Limit.PLAIN_BYTES >> 20} MiB. Keep bulk "
            "data in tensors or assets"
        )


def _write(out: io.BytesIO, value: Any) -> None:
    kind = type(value)
    if kind is str:
        _write_text(out, b"s", value)
    elif kind is int and -(2**63) <= value < 2**63:
        out.write(_INTEGER(b"i", value))
    elif kind is list:
        _write_list(out, value)
    elif value is None:
        out.write(b"N")
    elif kind is bool:
        out.write(b"T" if value else b"F")
    elif kind is float:
        out.write(_DOUBLE(b"d", value))
    else:
        name, contents = values.take_apart(value)
        _write_text(out, b"t", name)
        if type(contents) is bytes:
            out.write(_COUNTED(b"s", len(contents)))
            out.write(contents)
        else:
            _write(out, contents)


def utf8(text: str) -> bytes:
    """As C++ holds it. PyTorch's own conversion would refuse a lone surrogate."""
    return text.encode("utf-8", "surrogatepass")


def _write_text(out: io.BytesIO, tag: bytes, text: str) -> None:
    data = utf8(text)
    out.write(_COUNTED(tag, len(data)) + data)
    _check_length(out)


def _write_list(out: io.BytesIO, items: list[Any]) -> None:
    kinds = set(map(type, items))
    if kinds == {str} and (joined := "\0".join(items)).count("\0") == len(items) - 1:
        _write_text(out, b"S", joined)
    elif kinds == {float}:
        out.write(_COUNTED(b"D", len(items)) + array("d", items).tobytes())
    elif kinds == {int} and min(items) >= -(2**63) and max(items) < 2**63:
        out.write(_COUNTED(b"I", len(items)) + array("q", items).tobytes())
    elif kinds == {str, int} and _alternate(items):
        out.write(_COUNTED(b"P", len(items) // 2))
        _write_list(out, items[::2])
        _write_list(out, items[1::2])
    else:
        out.write(_COUNTED(b"l", len(items)))
        for item in items:
            _write(out, item)
    _check_length(out)


def _alternate(items: list[Any]) -> bool:
    """As the paths and versions of a module's many submodules do."""
    return len(items) % 2 == 0 and set(map(type, items[::2])) == {str}


def decode(message: torch.Tensor, supply: _Supply = values.Named.stand_in) -> Any:
    """`supply` makes something of each class, function or member of an enum."""
    return _Reader(ctypes.string_at(message.data_ptr(), message.numel()), supply).read()


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # Python has stored no such string, but C++ may store any bytes.
        return data.decode("utf-8", "surrogateescape")


class _Reader:
    def __init__(self, data: bytes, supply: _Supply) -> None:
        self._data = data
        self._supply = supply
        self._at = 0

    def read(self, *, raw: bool = False) -> Any:  # noqa: PLR0911 - One for each tag.
        data, at = self._data, self._at + 1
        tag = chr(data[at - 1])
        if tag in "NTF":
            self._at = at
            return None if tag == "N" else tag == "T"
        self._at = at + 8
        if tag == "d":
            return _UNPACK_DOUBLE(data, at)[0]
        number = _UNPACK_INTEGER(data, at)[0]
        if tag == "i":
            return number
        if tag == "l":
            return [self.read() for _ in range(number)]
        self._at += number * 8 if tag == "I" else number
        body = data[at + 8 : self._at]
        if tag == "s":
            return body if raw else _text(body)
        if tag == "I":
            return array("q", body).tolist()
        if tag == "S":
            return _text(body).split("\0")
        value = values.put_together(_text(body), self.read(raw=body == b"bytes"))
        return self._supply(value) if type(value) is values.Named else value
