"""Writes a torch.save file. plugin/interop/convert/torch_export.h is the other half."""

import contextlib
import ctypes
import math
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchcairn._native import classes, values, wire
from torchcairn._native.calls import run
from torchcairn._native.errors import StorageError
from torchcairn._state.live import build


def export(conversion: classes.Conversion, sources: list[classes.Source]) -> "classes.Report":
    written = False
    try:
        columns, places, tensor_file, file, report = run(conversion.start_export, sources)
        scratch = Path(os.fsdecode(wire.decode(tensor_file)))
        storage: Any = torch.UntypedStorage.from_file(str(scratch), False, scratch.stat().st_size)
        tensors = [_tensor_in(storage, *place) for place in places]
        with _shedding_pages(storage):
            _save(build(columns, tensors), Path(os.fsdecode(wire.decode(file))))
        written = True
    finally:
        run(conversion.finish_export, written)
    return report


def _tensor_in(storage: Any, dtype_name: str, shape: list[int], start: int) -> torch.Tensor:
    dtype = values.dtype_named(dtype_name)
    if 0 in shape:  # It would share the next tensor's address.
        return torch.empty(shape, dtype=dtype, device="cpu")
    own = storage[start : start + math.prod(shape) * dtype.itemsize]
    return torch.empty(0, dtype=dtype, device="cpu").set_(own).view(shape)


@contextlib.contextmanager
def _shedding_pages(mapped: torch.UntypedStorage) -> Iterator[None]:
    """torch.save reads each tensor in one go, which would leave all of the file resident."""
    done = threading.Event()
    extent = ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(mapped.nbytes())
    advise = ctypes.CDLL(None).madvise

    def shed() -> None:
        while not done.wait(0.01):
            advise(*extent, mmap.MADV_DONTNEED)

    thread = threading.Thread(target=shed)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _save(state: object, path: Path) -> None:
    try:
        with path.open("r+b") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # When a write fails, torch raises another error as it closes the archive.
        cause = error.__context__ or error
        raise StorageError(f"cannot write in {str(path.parent)!r}: {cause}") from error
