"""save() and save_async()."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typing_extensions import Unpack

from torchcairn import _native, _values
from torchcairn._assets import Assets, assets_argument
from torchcairn._distributed import ProcessGroup, membership
from torchcairn._errors import InvalidArgumentError
from torchcairn._native import StrPath
from torchcairn._request import call_with_state


class SaveOptions(TypedDict, total=False):
    """docs/python.md explains each."""

    store_as: Mapping[str, torch.dtype] | None
    inference: str | None
    group: ProcessGroup | None
    local: bool
    timeout: float
    check_replicas: bool
    memory_budget: int
    threads: int


def save_arguments(options: SaveOptions) -> dict[str, Any]:
    if unknown := options.keys() - SaveOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    members = membership(options.get("group"), local=options.get("local", False), collective=True)
    return {**options, **members}


def call_save(
    op: str,
    state: object,
    arguments: Mapping[str, Any],
    metadata: object,
    assets: Assets,
    *,
    subject: Any = None,
) -> _native.Reply:
    def extras() -> dict[str, Any]:
        if not _values.is_plain(metadata):
            raise InvalidArgumentError("metadata must be plain values, lists and dicts")
        is_first = arguments["rank"] == 0
        return {
            "metadata": metadata,
            "assets": assets_argument(assets, cleanup) if is_first else None,
        }

    overlap = arguments.get("overlap", False)
    with contextlib.ExitStack() as cleanup:
        reply, _ = call_with_state(
            op,
            state,
            arguments,
            restoring=False,
            more=extras,
            subject=subject,
            keep_tensors=overlap,
        )
    if overlap and reply.value:
        _guard_optimizer_steps()
        _copying[id(reply.handle)] = reply.handle
    return reply


def save(
    path: StrPath,
    state: object,
    *,
    metadata: object = None,
    assets: Assets = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves `state`, replacing any checkpoint at `path` atomically. It is durable on return.

    With torch.distributed initialised, every rank must call this, unless `local=True`.
    """
    arguments = {**save_arguments(options), "path": _native.path_argument(path)}
    call_save("_save", state, arguments, metadata, assets)


class SaveHandle:
    """A save in the background. Dropping this does not stop it, and a normal exit waits for it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def wait(self) -> None:
        """Returns when the checkpoint is durable, or raises why it is not."""
        wait_for_snapshots()
        _native.call("_wait_for_save", subject=self._handle)

    def done(self) -> bool:
        """Whether wait() would return or raise at once."""
        return bool(_native.call("_save_is_done", subject=self._handle).value)

    def wait_for_snapshot(self) -> None:
        """After `overlap=True`, returns when parameters may change outside an optimizer step."""
        wait_for_snapshots()


def save_async(
    path: StrPath,
    state: object,
    *,
    metadata: object = None,
    assets: Assets = None,
    overlap: bool = False,
    **options: Unpack[SaveOptions],
) -> SaveHandle:
    """Copies `state` and saves the copy in the background, after any earlier save has ended.

    With `overlap`, parameters and optimizer state are copied in the background too, and the next
    optimizer step waits for that.
    """
    arguments = {**save_arguments(options), "path": _native.path_argument(path), "overlap": overlap}
    return SaveHandle(call_save("_save_async", state, arguments, metadata, assets).handle)


# The handles of overlapped saves whose tensors may still be in use.
_copying: dict[int, Any] = {}


def wait_for_snapshots(*_: object) -> None:
    # Threads and signal handlers may wait side by side. Only one of them can pop a handle.
    for key, handle in _copying.copy().items():
        _native.call("_wait_for_snapshot", subject=handle)
        if _copying.pop(key, None) is not None:
            handle.release_tensors()


@functools.cache
def _guard_optimizer_steps() -> None:
    register_optimizer_step_pre_hook(wait_for_snapshots)
