"""Reading a checkpoint without live state."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from torchcairn._formats.opening import Step, open_source
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, run
from torchcairn._native.choices import Rename, Select, choosing, listed
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._native.progress import io_with_progress
from torchcairn._state.live import build


def load(
    path: StrPath,
    *,
    step: Step = "latest",
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    device: str | torch.device | None = None,
    ranks: int | None = None,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> Any:
    """Returns what was saved, with modules and optimizers as state dicts and every tensor whole.

    `path` is a checkpoint of any format, or a run with a `step`, as for all calls that read.
    """
    select = select if callable(select) else listed(select)
    with (
        io_with_progress("loading", memory_budget, threads) as io,
        choosing(select, exclude, rename) as keys,
    ):
        return build(*run(open_source(path, step, select, ranks).load, io, keys, device=device))


def load_inference(
    path: StrPath,
    *,
    step: Step = "latest",
    select: str | None = None,
    device: str | torch.device | None = None,
    ranks: int | None = None,
) -> dict[str, Any]:
    """Returns the state dict of the weights for inference, without reading anything else.

    `select` names other weights.
    """
    if callable(select):
        raise InvalidArgumentError("select names the key of the weights. For a function, use load")
    with io_with_progress("loading") as io, choosing(select) as keys:
        loaded = run(
            open_source(path, step, ranks=ranks).load, io, keys, device=device, for_inference=True
        )
    weights: dict[str, Any] = build(*loaded)
    return weights


def load_asset(path: StrPath, name: str, *, step: Step = "latest") -> Any:
    """Returns an asset's verified bytes, or its value if it was saved as a JSON value."""
    return asset_of(open_source(path, step), name)


def asset_of(source: "classes.Source | classes.ServedStep", name: str) -> Any:
    contents, is_json = run(source.read_asset, name=name)
    return json.loads(wire.decode(contents)) if is_json else wire.decode(contents)


def verify(
    path: StrPath,
    *,
    step: Step = "latest",
    memory_budget: int | None = None,
    threads: int | None = None,
) -> None:
    """Reads every byte of a checkpoint, and raises CorruptionError if any is wrong."""
    with io_with_progress("verifying", memory_budget, threads) as io:
        run(open_source(path, step).verify, io)


@dataclass(frozen=True)
class TensorInfo:
    """A saved tensor. `stored_dtype` differs from `dtype` if it was saved with `store_as`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stored_dtype: torch.dtype
    layout: str | None
    """The mesh and placements that it was saved from."""
    tied_to: str | None
    """The key that it shares its data with."""


@dataclass(frozen=True)
class CheckpointInfo:
    """What inspect() returns. A manager records the fields from `step` to `resumed_from`."""

    tensors: dict[str, TensorInfo] = field(repr=False)
    values: dict[str, Any] = field(repr=False)
    assets: dict[str, int]
    """Sizes by name."""
    metadata: Any
    time: float
    """Seconds since 1970."""
    tensor_bytes: int
    world_size: int
    producer: str
    inference: str | None
    step: int | None
    metrics: dict[str, float]
    recovery: tuple[int, int] | None
    resumed_from: int | None
    trimmed: list[str] = field(default_factory=list)
    """The keys that trim() has taken out."""


def inspect(path: StrPath, *, step: Step = "latest") -> CheckpointInfo:
    """Describes what a checkpoint holds. It reads no weights."""
    return info_of(open_source(path, step))


def info_of(source: classes.Source) -> CheckpointInfo:
    fields = wire.decode(run(source.inspect))
    fields["tensors"] = {key: TensorInfo(*row) for key, row in fields["tensors"].items()}
    return CheckpointInfo(**fields)
