"""Reading a checkpoint without live state."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from torchcairn import _native
from torchcairn._native import StrPath
from torchcairn._pickled import open_pickled
from torchcairn._rebuild import Rebuilder
from torchcairn._request import Select, select_argument


def _read(op: str, path: StrPath, **options: object) -> _native.Reply:
    encoded = _native.path_argument(path)
    opened = open_pickled(encoded, check_tensors=op not in ("_inspect", "_read_asset"))
    return _native.call(op, {**options, "path": encoded}, subject=opened)


def _load(op: str, path: StrPath, **options: object) -> Any:
    reply = _read(op, path, **options)
    return Rebuilder(reply.value, reply.tensors).build(0)


def load(
    path: StrPath,
    *,
    select: Select = None,
    device: str | torch.device | None = None,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> Any:
    """The saved nest, with modules and optimizers as state dicts and every tensor whole."""
    keys = select_argument(select)
    return _load(
        "_load", path, select=keys, device=device, memory_budget=memory_budget, threads=threads
    )


def load_inference(
    path: StrPath, *, select: str | None = None, device: str | torch.device | None = None
) -> dict[str, Any]:
    """The state dict of the weights for inference, without reading anything else.

    `path` is a checkpoint, or a manager's directory for its latest step. `select` names other
    weights.
    """
    weights: dict[str, Any] = _load(
        "_load_inference", path, select=select_argument(select), device=device
    )
    return weights


def load_asset(path: StrPath, name: str) -> Any:
    """An asset's verified bytes, or its value if it was saved as a JSON value."""
    contents, is_json = _read("_read_asset", path, name=name).value
    return json.loads(contents) if is_json else contents


def verify(path: StrPath, *, memory_budget: int | None = None, threads: int | None = None) -> None:
    """Reads every byte of a checkpoint, and raises CorruptionError if any is wrong."""
    _read("_verify", path, memory_budget=memory_budget, threads=threads)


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
    fields = _read("_inspect", path).value
    fields["tensors"] = {key: TensorInfo(*row) for key, row in fields["tensors"].items()}
    return CheckpointInfo(**fields)
