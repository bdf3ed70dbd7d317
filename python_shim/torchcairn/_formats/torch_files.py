"""Reads torch.save files, with torch.load(weights_only=True)."""

import argparse
import contextlib
import pathlib
import pickle
import re
import sys
import threading
import types
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from torchcairn._native.errors import (
    CheckpointError,
    CorruptionError,
    StorageError,
    UnsupportedError,
)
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

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        stored = dtype.elements(data).reshape(shape, order="F" if is_fortran else "C")
        self.array = stored.astype(stored.dtype.newbyteorder("="))


@register
class _UnpickledArrays(Kind):
    types = (_NumpyArray,)

    def describe(self, walk: Walk, thing: _NumpyArray, key: str, assign: Assign) -> Ref:
        return walk.visit(thing.array, key, None)


def _numpy_scalar(dtype: _NumpyDtype, data: bytes) -> Any:
    return dtype.elements(data)[0]


# Plain data that training scripts save, beyond what torch allows by itself.
_PLAIN: list[Any] = [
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
_NUMPY: list[Any] = [
    (_NumpyDtype, "numpy.dtype"),
    (_NumpyArray, "numpy.ndarray"),
    *((_NumpyArray, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_numpy_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_allowing = threading.Lock()


def unpickle(source: str | IO[bytes], *, mmap: bool = False) -> Any:
    """Raises UnsupportedError for a class that is not allowed."""
    with _allowing:
        # Leaving the context removes its entries, so it must not have any of the user's.
        theirs = torch.serialization.get_safe_globals()
        has_numpy = getattr(sys.modules.get("numpy"), "dtype", None) in theirs
        ours = [entry for entry in _PLAIN + ([] if has_numpy else _NUMPY) if entry not in theirs]
        try:
            with torch.serialization.safe_globals(ours):
                return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise UnsupportedError(
                    f"it holds a pickled {found[1]!r}, and unpickling that could run code"
                ) from None
            detail = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
            raise UnsupportedError(f"weights_only refuses it: {detail or error}") from None


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Gives a typed error for whatever reading a file raises: bad input can raise anything."""
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"cannot read {path!r}: {error}") from None
    except (PermissionError, IsADirectoryError) as error:
        raise StorageError(f"cannot read {path!r}: {error.strerror}") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise CorruptionError(f"{path!r} is damaged or cut short: {reason}") from error


def _check_archive(path: str, *, check_tensors: bool) -> bool:
    """Checks the CRCs, which torch.load does not. Returns whether tensors can be mapped."""
    with zipfile.ZipFile(path) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in records:
            raise UnsupportedError("it is a zip file, but not one from torch.save")
        if "constants.pkl" in records:
            raise UnsupportedError(
                "it is a TorchScript model. Load it with torch.jit.load and save that"
            )
        for name, info in records.items():
            # torch can be told to compute none, and then stores zero.
            if info.CRC != 0 and (check_tensors or not name.startswith("data/")):
                with archive.open(info) as record:
                    while record.read(1 << 18):
                        pass
        return all(info.compress_type == zipfile.ZIP_STORED for info in records.values())


def read(path: str, *, check_tensors: bool) -> Any:
    """The saved object. Its tensors are views of the file where that is possible."""
    with blaming(path), pathlib.Path(path).open("rb") as file:
        mmap = file.read(2) == b"PK" and _check_archive(path, check_tensors=check_tensors)
        file.seek(0)
        try:
            return unpickle(path if mmap else file, mmap=mmap)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{error}. If you trust the file, load it with torch.load(weights_only=False) "
                "and pass its state to torchcairn.save"
            ) from None


def view_of(
    storage: Any, start: int, size: int, dtype: torch.dtype, *geometry: Any
) -> torch.Tensor:
    """A tensor on some bytes of a mapped file. `geometry` is its offset, shape and strides."""
    if not 0 <= start <= start + size <= storage.nbytes():
        raise CorruptionError("a tensor reaches past its end")
    if size == 0 and 0 in geometry[1]:  # An empty slice would share the next tensor's address.
        return torch.empty(geometry[1], dtype=dtype, device="cpu")
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage[start : start + size], *geometry)


def map_file(path: str) -> Any:
    size = pathlib.Path(path).stat().st_size
    return torch.UntypedStorage.from_file(path, False, size)
