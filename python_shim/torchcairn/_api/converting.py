"""convert()."""

import os
from dataclasses import dataclass
from typing import Literal

import torch

from torchcairn._api.arguments import Select, selection
from torchcairn._formats.opening import unpickle_if_needed
from torchcairn._formats.torch_export import export
from torchcairn._native import classes, values, wire
from torchcairn._native.calls import StrPath, call, logger, path_argument, run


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
    opened = classes.Source(path_argument(source))
    conversion = call(
        classes.Conversion,
        path_argument(destination),
        call(classes.IoArguments, memory_budget=memory_budget, threads=threads),
        to=to,
        select=selection(select),
        dtype=None if dtype is None else values.dtype_name(dtype),
        shard_size=shard_size,
    )
    unpickle_if_needed(opened)
    count, size, left_out, tied = (
        export(conversion, opened) if to == "torch" else run(conversion.run, opened)
    )
    report = ConvertReport(count, size, wire.decode(left_out), wire.decode(tied))
    if report.left_out:
        logger.warning("%r lacks %s", os.fspath(destination), _in_short(report.left_out))
    return report


def _in_short(left_out: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for key, reason in left_out.items():
        by_reason.setdefault(reason, []).append(repr(key))
    return "; ".join(
        f"{', '.join(keys[:10])}{f' and {len(keys) - 10} more' if keys[10:] else ''} ({reason})"
        for reason, keys in by_reason.items()
    )
