"""Opens a checkpoint for the native calls. C++ reads most formats itself, and this the others."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from torchcairn._formats import dcp, numpy_files, torch_files
from torchcairn._formats.files import Unpickled, opened
from torchcairn._formats.foreign_keys import normalise_keys
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, path_argument, run
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.live import describe

Step = Literal["latest", "best"] | int
Steps = Step | Iterable[Step]


def new_source(path: StrPath, step: Step, wanted: object = None) -> classes.Source:
    """The keys in a list `wanted` say which files of a trainer's directory count."""
    keys = [wire.utf8(it) for it in wanted if isinstance(it, str)] if type(wanted) is list else []
    return classes.Source(path_argument(path), _step_text(step), keys)


def open_source(path: StrPath, step: Step = "latest", wanted: object = None) -> classes.Source:
    source = new_source(path, step, wanted)
    open_python_formats(source)
    return source


def open_sources(paths: Sequence[StrPath], step: Steps, wanted: object) -> list[classes.Source]:
    steps = list(step) if isinstance(step, Iterable) and not isinstance(step, str) else [step]
    if not steps:
        raise InvalidArgumentError("step is empty. Name some steps, or leave it out")
    pairs = run(classes.Source.addresses, [*map(path_argument, paths)], [*map(_step_text, steps)])
    return [open_source(os.fsdecode(path), one, wanted) for path, one in wire.decode(pairs)]


def _step_text(step: object) -> str:
    if isinstance(step, str):
        return step
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise InvalidArgumentError(f"step takes 'latest', 'best' or a number, not {step!r}")
    return str(operator.index(step))


def open_python_formats(source: classes.Source, live: object = None) -> None:
    """`live` is the state that is to be restored, if any."""
    for format_name, paths in wire.decode(run(source.find_for_python)):
        names = [*map(os.fsdecode, paths)]
        if format_name == "dcp":
            saved = dcp.read(source, names)
        else:
            with opened(source, names[0]) as file:
                saved = (numpy_files if format_name == "npz" else torch_files).read(file)
        normalise_keys(saved.state, live)
        _hand_over(saved, source, paths[0], format_name)


def _hand_over(saved: Unpickled, source: classes.Source, path: bytes, format_name: str) -> None:
    description = describe(saved.state, classes.Description(), restoring=False).description

    def row(tensor: torch.Tensor) -> int:
        return description.add_tensor_node(description.add_tensor(tensor))

    chunks = [it for it in saved.chunks if it.data.numel() > 0]
    rows = [[row(it.whole), row(it.data), row(it.stored_bytes), it.crc, it.offset] for it in chunks]
    description.send()
    run(
        source.take_unpickled,
        description.native,
        path,
        format_name,
        rows,
        [it.origin for it in chunks],
        [os.fsencode(it.file) for it in chunks],
        unreadable=saved.unreadable,
        has_stand_ins=saved.has_stand_ins,
    )
