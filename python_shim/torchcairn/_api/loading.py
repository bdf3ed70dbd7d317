"""Reading a checkpoint without live state."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from torchcairn._api.arguments import Select, selection
from torchcairn._formats.opening import unpickle_if_needed
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, call, path_argument, run
from torchcairn._state.live import build


def _open(path: StrPath, *, check_tensors: bool = True) -> classes.Source:
    source = classes.Source(path_argument(path))
    unpickle_if_needed(source, check_tensors=check_tensors)
    return source


def load(
    path: StrPath,
    *,
    select: Select = None,
    device: str | torch.device | None = None,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> Any:
    """The saved nest, with modules and optimizers as state dicts and every tensor whole."""
    io = call(classes.IoArguments, memory_budget=memory_budget, threads=threads)
    return build(*run(_open(path).load, io, select=selection(select), device=device))


def load_inference(
    path: StrPath, *, select: str | None = None, device: str | torch.device | None = None
) -> dict[str, Any]:
    """The state dict of the weights for inference, without reading anything else.

    `path` is a checkpoint, or a manager's directory for its latest step. `select` names other
    weights.
    """
    io, keys = classes.IoArguments(), selection(select)
    loaded = run(_open(path).load, io, select=keys, device=device, for_inference=True)
    weights: dict[str, Any] = build(*loaded)
    return weights


def load_asset(path: StrPath, name: str) -> Any:
    """An asset's verified bytes, or its value if it was saved as a JSON value."""
    contents, is_json = run(_open(path, check_tensors=False).read_asset, name=name)
    return json.loads(wire.decode(contents)) if is_json else wire.decode(contents)


def verify(path: StrPath, *, memory_budget: int | None = None, threads: int | None = None) -> None:
    """Reads every byte of a checkpoint, and raises CorruptionError if any is wrong."""
    io = call(classes.IoArguments, memory_budget=memory_budget, threads=threads)
    run(_open(path).verify, io)


@dataclass(frozen=True)
class TensorInfo:
    dtype: torch.dtype
    shape: tuple[int, ...]
    stored_dtype: torch.dtype
    layout: str | None  # The mesh and placements that it was saved from.
    tied_to: str | None  # The key that it shares its data with.


@dataclass(frozen=True)
class CheckpointInfo:
    tensors: dict[str, TensorInfo] = field(repr=False)
    values: dict[str, Any] = field(repr=False)
    assets: dict[str, int]  # Sizes by name.
    metadata: Any
    time: float  # Seconds since 1970.
    tensor_bytes: int
    world_size: int
    producer: str
    inference: str | None
    # A manager records these.
    step: int | None
    metrics: dict[str, float]
    recovery: tuple[int, int] | None
    resumed_from: int | None


def inspect(path: StrPath) -> CheckpointInfo:
    """What a checkpoint holds. It reads no tensor data."""
    fields = wire.decode(run(_open(path, check_tensors=False).inspect))
    fields["tensors"] = {key: TensorInfo(*row) for key, row in fields["tensors"].items()}
    return CheckpointInfo(**fields)
