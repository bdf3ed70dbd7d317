"""Refuses plain values that no manifest can hold, before C++ spends 72 bytes on each item.

The counts are the least that the values take. plugin/format/ has the exact check.
"""

import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

from torchcairn._native.constants import Limit
from torchcairn._native.errors import UnsupportedError

_UNTYPED_SCALARS = frozenset({type(None), bool, int, float, str})
_Size = tuple[int, int]  # Protobuf fields, and bytes.


def check_values(values: Iterable[Any], subject: str) -> None:
    """Raises UnsupportedError if they are too large together. `subject` says whose they are."""
    _Meter(subject).of_all(values, 0)


class _Meter:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._known: dict[int, _Size] = {}  # By id, since sharing can multiply a size.

    def of_all(self, values: Iterable[Any], depth: int) -> _Size:
        fields = size = 0
        for value in values:
            if value is not None:
                more_fields, more_bytes = self._of(value, depth)
                fields, size = self._checked(fields + more_fields, size + more_bytes)
        return fields, size

    def _of(self, value: Any, depth: int) -> _Size:
        if isinstance(value, str | bytes | bytearray):
            return 1, len(value)
        if not isinstance(value, list | tuple | set | frozenset | dict):
            return 1, value.nbytes if type(value).__module__ == "numpy" else 0
        if depth > Limit.VALUE_DEPTH:
            raise UnsupportedError(
                f"cannot checkpoint {self._subject}: a plain value nests more than "
                f"{Limit.VALUE_DEPTH} levels deep. Flatten it"
            )
        if id(value) not in self._known:
            parts = (value, value.values()) if isinstance(value, dict) else (value,)
            fields, size = self._of_items(parts, depth + 1)
            self._known[id(value)] = fields + (1 if type(value) is list else 2), size
        return self._known[id(value)]

    def _of_items(self, parts: tuple[Collection[Any], ...], depth: int) -> _Size:
        count = sum(map(len, parts))
        self._checked(0, count)
        kinds = set(map(type, itertools.chain(*parts)))
        if kinds == {float}:
            return 0, 8 * count
        self._checked(count, 0)
        if kinds == {type(None)}:
            return count, 2 * count
        if kinds == {int}:  # A byte holds seven bits, and one is the sign.
            bits = count + sum(map(int.bit_length, itertools.chain(*parts)))
            return count, max(count, bits // 7)
        if kinds <= _UNTYPED_SCALARS:
            types = list(map(type, itertools.chain(*parts)))
            nones = types.count(type(None))
            fields, size = self._checked(2 * count - nones, 4 * count - 2 * nones)
            is_text = map(operator.is_, types, itertools.repeat(str))
            return fields, size + sum(
                map(len, itertools.compress(itertools.chain(*parts), is_text))
            )
        fields, size = self.of_all(itertools.chain(*parts), depth)
        return fields + count, size + 2 * count

    def _checked(self, fields: int, size: int) -> _Size:
        if fields > Limit.FIELDS or size > Limit.PLAIN_BYTES:
            raise UnsupportedError(
                f"cannot checkpoint {self._subject}: plain values may take {Limit.FIELDS} fields "
                f"and {Limit.PLAIN_BYTES >> 20} MiB in all. Keep bulk data in tensors or assets"
            )
        return fields, size
