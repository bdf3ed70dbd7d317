"""Writes a torch.save file. plugin/interop/pickle/torch_export.h is the other half."""

import math
import os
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
        _save(build(columns, tensors), Path(os.fsdecode(wire.decode(file))))
        written = True
    finally:
        run(conversion.finish_export, written)
    return report


def _save(state: object, path: Path) -> None:
    try:
        with path.open("xb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # When a write fails, torch raises another error as it closes the archive.
        cause = error.__context__ or error
        raise StorageError(f"cannot write in {str(path.parent)!r}: {cause}") from error
