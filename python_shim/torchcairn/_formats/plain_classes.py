"""The classes of plain data that a pickle may name."""

import argparse
import pathlib
import re
import sys
import types
from typing import Any

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.walk import Assign, Walk


class _NumpyDtype:
    """Stands in for numpy.dtype, whose own unpickling would let a file forge object pointers."""

    def __init__(self, name: str, *_: object) -> None:
        import numpy  # noqa: PLC0415

        if not re.fullmatch(r"[biufcSU]\d+", name):
            raise UnsupportedError(f"a NumPy value has the dtype {name!r}")
        self.dtype = numpy.dtype(name)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])

    def elements(self, data: bytes) -> Any:
        return sys.modules["numpy"].frombuffer(data, self.dtype)


class _NumpyArray:
    def __init__(self, *_: object) -> None:
        self.array: Any = None
        self.inert: Any = None  # What stands for its dtype, if that is not allowed.

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        if not isinstance(dtype, _NumpyDtype):
            self.inert = dtype
            return
        stored = dtype.elements(data).reshape(shape, order="F" if is_fortran else "C")
        self.array = stored.astype(stored.dtype.newbyteorder("="))


@register
class _UnpickledArrays(Kind):
    types = (_NumpyArray,)

    def describe(self, walk: Walk, thing: _NumpyArray, key: str, assign: Assign) -> Ref:
        return walk.visit(thing.array, key, None)


def _numpy_scalar(dtype: object, data: bytes) -> Any:
    return dtype.elements(data)[0] if isinstance(dtype, _NumpyDtype) else dtype


# Plain data that training scripts save, beyond what torch allows by itself.
PLAIN: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    bytes,
    frozenset,
    range,
    *(
        (kind, f"{module}.{kind.__name__}")
        for kind in (pathlib.PosixPath, pathlib.PurePosixPath)
        for module in ("pathlib", "pathlib._local")
    ),
]
NUMPY: list[Any] = [
    (_NumpyDtype, "numpy.dtype"),
    (_NumpyArray, "numpy.ndarray"),
    *((_NumpyArray, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_numpy_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
