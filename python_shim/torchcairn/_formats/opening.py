"""Opens the formats that are built on pickle for the native calls. C++ opens all others."""

import os

import torch

from torchcairn._formats import dcp, torch_files
from torchcairn._formats.foreign_keys import normalise_keys
from torchcairn._native import classes, wire
from torchcairn._native.calls import run
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.live import describe


def unpickle_if_needed(source: classes.Source, *, check_tensors: bool = True) -> None:
    found = run(source.find_pickle)
    if found is None:
        return
    format_name, path = found[0], wire.decode(found[1])
    name = os.fsdecode(path)
    if not name.startswith("/"):
        raise UnsupportedError(f"{name!r} is built on pickle. Copy it to a local path to read it")
    if format_name == "torch":
        saved = dcp.Unpickled(torch_files.read(name, check_tensors=check_tensors))
    else:
        saved = dcp.read(name)
    normalise_keys(saved.state)
    description = describe(saved.state, classes.Description(), restoring=False).description

    def row(tensor: torch.Tensor) -> int:
        return description.add_tensor_node(description.add_tensor(tensor))

    chunks = [[row(it.whole), row(it.data), row(it.stored_bytes), it.crc] for it in saved.chunks]
    description.send()
    run(
        source.take_unpickled,
        description.native,
        path,
        format_name,
        chunks,
        [it.origin for it in saved.chunks],
        files=[it.file for it in saved.chunks],
        unreadable=saved.unreadable,
    )
