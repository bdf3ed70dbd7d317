"""convert()."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from torchcairn import _native, _torch_files
from torchcairn._errors import StorageError
from torchcairn._native import StrPath
from torchcairn._pickled import open_pickled
from torchcairn._rebuild import Rebuilder
from torchcairn._request import Select, select_argument


@dataclass(frozen=True)
class ConvertReport:
    tensor_count: int
    tensor_bytes: int
    left_out: dict[str, str]  # What the destination does not hold, and why.
    tied: dict[str, str]  # For safetensors: names not written, with the name that has their data.


def convert(
    source: StrPath,
    destination: StrPath,
    to: Literal["torchcairn", "safetensors", "torch", "tf"] = "torchcairn",
    *,
    select: Select = None,
    dtype: torch.dtype | str | None = None,
    shard_size: int | None = None,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> ConvertReport:
    """Streams a checkpoint of any format into a new one, which is durable on return.

    It replaces nothing. What the target format cannot hold is in the report, and in a warning.
    `source` may be a manager's directory, for its latest step. docs/formats.md has the details.
    """
    path = _native.path_argument(source)
    arguments = {
        "path": path,
        "destination": _native.path_argument(destination),
        "to": to,
        "select": select_argument(select),
        "dtype": dtype,
        "shard_size": shard_size,
        "memory_budget": memory_budget,
        "threads": threads,
    }
    opened = open_pickled(path)
    if to == "torch":
        report = ConvertReport(**_export(arguments, opened))
    else:
        report = ConvertReport(**_native.call("_convert", arguments, subject=opened).value)
    if report.left_out:
        _native.logger.warning("%r lacks %s", os.fspath(destination), _in_short(report.left_out))
    return report


def _export(arguments: dict[str, Any], opened: Any) -> Any:
    """plugin/interop/torch_export.h is the other half."""
    plan, _, export = _native.call("_start_export", arguments, subject=opened)
    written = False
    try:
        storage = _torch_files.map_file(os.fsdecode(plan["tensor_file"]))
        tensors = [
            _torch_files.view_of(storage, start, math.prod(shape) * dtype.itemsize, dtype, 0, shape)
            for dtype, shape, start in plan["tensors"]
        ]
        _save(Rebuilder(plan["rows"], tensors).build(0), Path(os.fsdecode(plan["file"])))
        written = True
    finally:
        _native.call("_finish_export", {"written": written}, subject=export)
    return plan["report"]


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


def _in_short(left_out: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for key, reason in left_out.items():
        by_reason.setdefault(reason, []).append(repr(key))
    return "; ".join(
        f"{', '.join(keys[:10])}{f' and {len(keys) - 10} more' if keys[10:] else ''} ({reason})"
        for reason, keys in by_reason.items()
    )
