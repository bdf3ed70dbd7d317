"""Reads .npz files. Their arrays of numbers become tensors."""

import contextlib
import zipfile
from typing import Any

import torch

from torchcairn._formats.files import Stretch, Unpickled, unpacked
from torchcairn._native.errors import UnsupportedError


def read(stretch: Stretch) -> Unpickled:
    out = Unpickled({}, has_stand_ins=True)
    with zipfile.ZipFile(stretch) as archive:
        for info in archive.infolist():
            key = info.filename.removesuffix(".npy")
            with contextlib.ExitStack() as cleanup:
                if info.compress_type == zipfile.ZIP_STORED:
                    record = stretch.record(info)
                else:
                    record = cleanup.enter_context(unpacked(stretch.file.name, archive.open(info)))
                try:
                    out.state[key] = _array_in(record, out)
                except UnsupportedError as error:
                    out.state[key], out.unreadable[key] = "<unreadable array>", str(error)
    return out


def _array_in(record: Stretch, out: Unpickled) -> Any:
    from numpy.lib import format as npy  # noqa: PLC0415 - NumPy is optional.

    major, _ = npy.read_magic(record)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(record)
    name = getattr(torch, dtype.name, None) if dtype.kind in "biufc" else None
    if name is None and dtype.kind not in "SU":
        raise UnsupportedError(f"PyTorch has no dtype for NumPy's {dtype}")
    if name is None or not dtype.isnative:
        record.contents()
        record.seek(0)
        array = npy.read_array(record)
        return array.tolist() if name is None else torch.from_numpy(array.astype(dtype.name))
    dense = torch.empty(shape[::-1] if is_fortran else shape, device="meta").stride()
    strides = dense[::-1] if is_fortran else dense
    out.chunks.append(chunk := record.chunk(name, 0, shape, strides, skip=record.tell()))
    return chunk.data
