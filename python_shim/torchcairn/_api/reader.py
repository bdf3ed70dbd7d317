"""open(): a checkpoint as a mapping that reads what it is asked for."""

import copy
import difflib
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from typing_extensions import Self

from torchcairn._api.loading import CheckpointInfo, asset_of, info_of
from torchcairn._api.slicing import SlicePlan, plan_slice
from torchcairn._formats.opening import Step, open_source
from torchcairn._native import classes, values, wire
from torchcairn._native.calls import StrPath, call, run
from torchcairn._native.errors import InvalidArgumentError, UnsupportedError
from torchcairn._native.progress import io_with_progress
from torchcairn._state.keys import is_under


class Reader(Mapping[str, Any]):
    """What open() returns. It maps each key to a plain value or a LazyTensor.

    Any thread may use it, one at a time. It keeps the files open, so on a local disk it outlives
    the pruning of its step.
    """

    def __init__(self, source: classes.Source, device: str | torch.device | None) -> None:
        path, self._unreadable, is_native = wire.decode(run(source.pin))
        self.path: str = os.fsdecode(path)
        self._source: classes.Source | None = source
        self._device = device
        self._lock = threading.RLock()
        # Only a manifest can still be inspected once the files are closed.
        self._inspect = functools.partial(info_of, source)
        if not is_native:
            self._inspect = functools.partial(copy.copy, info_of(source))

    @functools.cached_property
    def info(self) -> CheckpointInfo:
        """As inspect() gives it."""
        with self._lock:
            return self._inspect()

    def __getitem__(self, key: str) -> Any:
        if reason := self._unreadable.get(key):
            raise UnsupportedError(f"cannot read {key!r} of {self.path!r}: {reason}")
        with self._lock:
            source = self._source if isinstance(key, str) else None
            found = None if source is None else wire.decode(call(source.describe_tensor, key))
        if found is not None:
            return LazyTensor(self, key, *found)
        if key in self.info.tensors:
            return LazyTensor(self, key, self.info.tensors[key].dtype, self.info.tensors[key].shape)
        if key in self.info.values:
            return self.info.values[key]
        raise _NoSuchKeyError(self, key)

    def __contains__(self, key: object) -> bool:
        return key in self.info.tensors or key in self.info.values

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self.info.tensors, self.info.values)

    def __len__(self) -> int:
        return len(self.info.tensors) + len(self.info.values)

    def asset(self, name: str) -> Any:
        """As load_asset() gives it."""
        with self._lock:
            return asset_of(self._open(), name)

    def close(self) -> None:
        """Closes the files. What was read stays valid."""
        with self._lock:
            if self._source is not None:
                run(self._source.close_files)
            self._source = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" * (self._source is None)
        counts = f"{len(self.info.tensors)} tensors and {len(self.info.values)} values"
        return f"<Reader of {self.path!r}, {counts}{state}>"

    def _open(self) -> classes.Source:
        if self._source is None:
            raise InvalidArgumentError(f"the reader of {self.path!r} is closed. Open it again")
        return self._source

    def _read(self, key: str, plan: SlicePlan) -> torch.Tensor:
        boxes = plan.origins, plan.shapes, plan.shape
        with self._lock, io_with_progress("reading") as io:
            return run(self._open().read_boxes, io, key, *boxes, device=self._device)


class _NoSuchKeyError(KeyError):
    """Looks for similar keys only when it is shown, since get() drops it."""

    def __init__(self, reader: Reader, key: object) -> None:
        super().__init__(key)
        self._reader = reader

    def __str__(self) -> str:
        key, keys = str(self.args[0]), list(self._reader)
        near = [it for it in keys if is_under(it, key)] or difflib.get_close_matches(key, keys)
        return f"{self._reader.path!r} has no tensor or value {key!r}. It has {(near or keys)[:5]}"


class LazyTensor:
    """A saved tensor. Indexing it reads and verifies that part, and `[...]` all of it."""

    def __init__(self, reader: Reader, key: str, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.key = key
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self._reader = reader

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.key!r} is a scalar, and has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> torch.Tensor:
        plan = plan_slice(self.shape, index)
        part = self._reader._read(self.key, plan)[plan.picks]
        # A view would keep all that was read alive.
        is_all = part.untyped_storage().nbytes() == part.nbytes and part.is_contiguous()
        return part if is_all else part.clone(memory_format=torch.contiguous_format)

    def __repr__(self) -> str:
        dtype = values.dtype_name(self.dtype)
        return f"<LazyTensor {self.key!r}, {dtype}{list(self.shape)}; read it with [...]>"


def open(
    path: StrPath,
    *,
    step: Step = "latest",
    device: str | torch.device | None = None,
    ranks: int | None = None,
) -> Reader:
    """Opens a checkpoint of any format, or a run's `step`, without reading its tensors."""
    return Reader(open_source(path, step, ranks=ranks), device)
