"""`import torchcairn.integrations.dcp as dcp`, in place of torch.distributed.checkpoint.

It has its own save, async_save and load. Every other name is PyTorch's.
"""

import functools
import io
import os
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as _stock
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse
from torch.distributed.checkpoint.stateful import Stateful

import torchcairn as tc
from torchcairn._upstream.omegaconf_parts import Unresolved, is_config
from torchcairn.integrations._common import (
    check_not_saved_over,
    is_reachable,
    logger,
    warn_of_fallback,
)

_Path = str | os.PathLike[str]
_dcp: Any = _stock
_TORCH_SAVE = _dcp.filesystem.SerializationFormat.TORCH_SAVE
# Trainers such as torchtitan know a finished checkpoint by this file.
_MARKER = ".metadata"
_AS_DCP: dict[str, Any] = {
    "assets": {_MARKER: b"A torchcairn checkpoint. Load it with torchcairn.integrations.dcp.\n"},
    "expose_assets": True,
    "take_over": ["*.distcp", "*.metadata", ".metadata.tmp"],
}


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_stock, name)


def _taking_second(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """PyTorch still takes the writer or the reader by position."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def either_way(*arguments: Any, **keywords: Any) -> Any:
            return function(
                *arguments[:1], **dict(zip([name], arguments[1:], strict=False)), **keywords
            )

        return either_way

    return decorate


@_taking_second("storage_writer")
def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: _Path | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Saves atomically and durably. Returns a Metadata of this rank's entries."""
    given = dict(locals())
    if (path := _destination(given)) is None:
        return _dcp.save(**given)
    entries = _entries_to_save(state_dict)
    tc.save(path, entries, **_AS_DCP, **_members(process_group, no_dist))
    return _metadata_of(entries)


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: _Path | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Copies the state, and returns a Future for what save() returns.

    For a stager that works in the background, that Future is in an AsyncSaveResponse.
    """
    given = dict(locals())
    if (path := _destination(given)) is None:
        return _dcp.async_save(**given)
    entries = _entries_to_save(state_dict)
    handle = tc.save_async(path, entries, **_AS_DCP, **_members(process_group, no_dist))
    saved = _FutureOfSave(handle, _metadata_of(entries))
    if async_stager is None or not isinstance(async_stager.stage({}), Future):
        return saved
    staged: Future[None] = Future()
    staged.set_result(None)
    return AsyncSaveResponse(staged, saved)


@_taking_second("storage_reader")
def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: _Path | None = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Fills `state_dict` in place. What was saved and is not asked for is ignored."""
    given = dict(locals())
    path = checkpoint_id or getattr(storage_reader, "path", None)
    if path is None or not is_reachable(str(path)) or tc.standing(path) == "foreign":
        _dcp.load(**given)
        return
    if custom := _custom(
        given, storage_reader=_dcp.FileSystemReader, planner=_dcp.DefaultLoadPlanner
    ):
        raise tc.UnsupportedError(
            f"{custom} cannot read {os.fspath(path)!r}, which is in torchcairn's format. "
            "Leave it out"
        )
    check_not_saved_over(path, "*.distcp")
    states = _states_of(state_dict)
    places = list(_places(states, ""))
    entries = {key: _receiver(owner[name]) for key, owner, name in places}
    members = _members(process_group, no_dist)
    is_partial = getattr(planner, "allow_partial_load", False)
    # An empty selection would be all keys, but this rank still has to take part.
    select = None if is_partial else list(entries) or None
    status = tc.restore(path, entries, select=select, strict=False, cast=True, **members)
    # A key that was not saved may still have saved keys below it, which make no value.
    values = {key: it.value for key, it in entries.items() if isinstance(it, tc.Value)}
    lacking = [key for key, value in values.items() if isinstance(value, dict)]
    lacking += status.drop_pending().missing
    if status.mismatched or (lacking and not is_partial):
        reasons = status.reasons or f"it lacks {lacking}"
        raise tc.MismatchError(f"{os.fspath(path)!r} does not fit the state: {reasons}")
    for key, owner, name in places:
        if (
            key not in lacking
            and (restored := _received(entries[key], owner[name])) is not owner[name]
        ):
            owner[name] = restored
    for name in sorted(states):  # In one order on all ranks, since they may use collectives.
        if isinstance(state_dict[name], Stateful):
            state_dict[name].load_state_dict(states[name])
        else:
            state_dict[name] = states[name]


def _custom(given: Mapping[str, Any], **usual: type) -> str | None:
    for name, cls in usual.items():
        if given[name] is not None and type(given[name]) is not cls:
            return f"{name}={type(given[name]).__name__}"
    return None


def _destination(given: Mapping[str, Any]) -> _Path | None:
    """None if the save is PyTorch's to make."""
    writer = given["storage_writer"]
    path: _Path | None = given["checkpoint_id"] or getattr(writer, "path", None)
    custom = _custom(given, storage_writer=_dcp.FileSystemWriter, planner=_dcp.DefaultSavePlanner)
    if not given["use_collectives"]:
        custom = "use_collectives=False"
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        custom = "a writer's extension"
    if getattr(writer, "serialization_format", _TORCH_SAVE) != _TORCH_SAVE:
        custom = "a writer's serialization_format"
    if path is not None and not is_reachable(str(path)):
        custom = "this kind of URL"
    if custom is None:
        if path is None:
            raise tc.InvalidArgumentError("pass checkpoint_id, to say where to save")
        may_replace = getattr(writer, "overwrite", True)
        if not may_replace and tc.standing(path, marker=_MARKER) in ("committed", "foreign"):
            raise tc.AlreadyExistsError(
                f"{os.fspath(path)!r} is a checkpoint already, and the writer has overwrite=False"
            )
        return path
    if path is not None and "://" not in str(path) and tc.standing(path) == "committed":
        raise tc.AlreadyExistsError(
            f"{custom} cannot replace {os.fspath(path)!r}, which is in torchcairn's format. "
            "Remove it, or save to another path"
        )
    warn_of_fallback("torch.distributed.checkpoint", f"{custom} is not supported")
    return None


def _members(process_group: Any, no_dist: bool) -> dict[str, Any]:
    if no_dist or not dist.is_initialized():
        return {"local": True}
    return {"group": dist.group.WORLD if process_group is None else process_group}


def _states_of(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    state_dict = Unresolved(state_dict) if is_config(state_dict) else state_dict
    items = sorted(state_dict.items(), key=lambda item: item[0])
    return {name: it.state_dict() if isinstance(it, Stateful) else it for name, it in items}


def _is_nest(thing: object) -> bool:
    return isinstance(thing, MutableMapping) or (
        isinstance(thing, list) and any(torch.is_tensor(it) or _is_nest(it) for it in thing)
    )


def _places(nest: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf's key, its container and its name there. The keys are those that DCP gives."""
    nest = Unresolved(nest) if is_config(nest) else nest
    for name, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        if _is_nest(item):
            yield from _places(item, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", nest, name


def _entries_to_save(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, owner, name in _places(_states_of(state_dict), ""):
        if key in entries:
            raise tc.InvalidArgumentError(f"two things in the state have the key {key!r}")
        item = owner[name]
        entries[key] = item.getvalue() if isinstance(item, io.BytesIO) else item
    return entries


def _receiver(live: object) -> object:
    if torch.is_tensor(live) or isinstance(live, tc.PerRank | tc.Sharded):
        return live
    return tc.Value(live.getvalue() if isinstance(live, io.BytesIO) else live)


def _received(receiver: Any, live: object) -> object:
    value = receiver.value if isinstance(receiver, tc.Value) else receiver
    return io.BytesIO(value) if isinstance(live, io.BytesIO) else value


def _metadata_of(entries: Mapping[str, Any]) -> Any:
    def describe(item: Any) -> Any:
        if not torch.is_tensor(item):
            return _dcp.BytesStorageMetadata()
        whole = _dcp.ChunkStorageMetadata(torch.Size([0] * item.dim()), item.shape)
        return _dcp.TensorStorageMetadata(TensorProperties(item.dtype), item.shape, [whole])

    return _dcp.Metadata({key: describe(item) for key, item in entries.items()})


class _FutureOfSave(Future[Any]):
    """A failure fails the exit, unless somebody has asked this."""

    def __init__(self, handle: tc.SaveHandle, result: Any) -> None:
        super().__init__()
        self._handle, self._value = handle, result
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._follow, name="torchcairn-future").start()

    def _follow(self) -> None:
        if self._handle._succeeds():
            self.set_result(self._value)
        else:
            logger.warning("a background save failed: that to %r", self._handle._path)
            self.set_exception(tc.CheckpointError())

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            if super().exception(timeout) is not None:
                self._handle.wait()
        except tc.CheckpointError as error:
            return error
        return None

    def result(self, timeout: float | None = None) -> Any:
        if error := self.exception(timeout):
            raise error
        return self._value
