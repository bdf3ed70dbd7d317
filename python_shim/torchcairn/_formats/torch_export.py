"""Writes a torch.save file. plugin/interop/pickle/torch_export.h is the other half."""

import contextlib
import ctypes
import math
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from torchcairn._formats import files
from torchcairn._native import classes, values, wire
from torchcairn._native.calls import run
from torchcairn._native.errors import StorageError
from torchcairn._state.live import build


def export(conversion: classes.Conversion, sources: list[classes.Source]) -> "classes.Report":
    written = False
    try:
        columns, places, tensor_file, file, report = run(conversion.start_export, sources)
        storage = files.map_file(os.fsdecode(wire.decode(tensor_file)))
        tensors = []
        for dtype_name, shape, start in places:
            dtype = values.dtype_named(dtype_name)
            size = math.prod(shape) * dtype.itemsize
            tensors.append(files.view_of(storage, start, size, dtype, shape))
        with _shedding_pages(storage):
            _save(build(columns, tensors), Path(os.fsdecode(wire.decode(file))))
        written = True
    finally:
        run(conversion.finish_export, written)
    return report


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
