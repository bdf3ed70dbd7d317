"""convert(), export() and average(): each streams checkpoints into a new one."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import torch
from typing_extensions import Unpack

from torchcairn._api.arguments import check_names
from torchcairn._formats import torch_export
from torchcairn._formats.opening import Step, Steps, open_source, open_sources
from torchcairn._native import classes, values, wire
from torchcairn._native.calls import StrPath, call, logger, path_argument, run
from torchcairn._native.choices import Rename, Select, choosing, listed
from torchcairn._native.progress import io_with_progress

Target = Literal["torchcairn", "safetensors", "torch", "tf"]


class ConvertOptions(TypedDict, total=False):
    """As convert() takes them. docs/guides/tools.md explains each."""

    select: Select
    exclude: Select
    rename: Rename
    dtype: torch.dtype | str | None
    shard_size: int | None
    ranks: int | None
    memory_budget: int | None
    threads: int | None


@dataclass(frozen=True)
class ConvertReport:
    """What convert(), export() or average() has written."""

    tensor_count: int
    tensor_bytes: int
    left_out: dict[str, str]
    """What the destination does not hold, and why."""
    tied: dict[str, str]
    """For safetensors: the names that were not written, each with the name that has its data."""


def convert(
    source: StrPath,
    destination: StrPath,
    to: Target = "torchcairn",
    *,
    step: Step = "latest",
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    dtype: torch.dtype | str | None = None,
    shard_size: int | None = None,
    ranks: int | None = None,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> ConvertReport:
    """Streams a checkpoint of any format, or a run's `step`, into a new one.

    That is durable on return, and replaces nothing. What it lacks of the source is in the report,
    and in a warning.
    """
    options = ConvertOptions(
        select=select,
        exclude=exclude,
        rename=rename,
        dtype=dtype,
        shard_size=shard_size,
        memory_budget=memory_budget,
        threads=threads,
    )
    chosen = _checked(options)
    return write([open_source(source, step, chosen["select"], ranks)], destination, to, chosen)


def export(
    source: StrPath,
    destination: StrPath,
    *,
    step: Step = "latest",
    **options: Unpack[ConvertOptions],
) -> ConvertReport:
    """Writes the weights for inference as safetensors, with their configuration and tokenizer.

    A key in `select` names other weights. All other keys count from the weights down.
    """
    sources = [open_source(source, step, ranks=options.get("ranks"))]
    return write(sources, destination, "safetensors", _checked(options), for_inference=True)


def average(
    sources: StrPath | Iterable[StrPath],
    destination: StrPath,
    to: Target = "torchcairn",
    *,
    weights: Iterable[float] | None = None,
    step: Steps = "latest",
    **options: Unpack[ConvertOptions],
) -> ConvertReport:
    """Writes the mean of several checkpoints' floating-point tensors, and all else from the last.

    `weights` need not add up to one. Several steps are one for each source, or all of one run.
    """
    chosen = _checked(options)
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    opened = open_sources(paths, step, chosen["select"], chosen.get("ranks"))
    numbers = (
        [] if weights is None else [it.item() if torch.is_tensor(it) else it for it in weights]
    )
    return write(opened, destination, to, chosen, weights=numbers)


def _checked(options: ConvertOptions) -> dict[str, Any]:
    """`select` is needed twice, which an iterator would not survive."""
    check_names(options, ConvertOptions)
    select = options.get("select")
    return {**options, "select": select if callable(select) else listed(select)}


def write(
    sources: list[classes.Source],
    destination: StrPath,
    to: str,
    options: Mapping[str, Any],
    *,
    weights: Sequence[float] | None = None,
    for_inference: bool = False,
    has_patterns: bool = False,
) -> ConvertReport:
    """With `weights`, even none, it writes the average of the sources."""
    label, get = "converting" if weights is None else "averaging", options.get
    with (
        io_with_progress(label, get("memory_budget"), get("threads")) as io,
        choosing(get("select"), get("exclude"), get("rename"), has_patterns=has_patterns) as keys,
    ):
        conversion = call(
            classes.Conversion,
            path_argument(destination),
            io,
            keys,
            to=to,
            dtype=None if get("dtype") is None else values.dtype_name(options["dtype"]),
            shard_size=get("shard_size"),
            for_inference=for_inference,
            weights=weights,
        )
        count, size, left_out, tied = (
            torch_export.export(conversion, sources)
            if to == "torch"
            else run(conversion.run, sources)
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
