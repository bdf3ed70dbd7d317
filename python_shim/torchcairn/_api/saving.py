"""save() and save_async()."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from typing_extensions import Unpack

from torchcairn._api.arguments import (
    SaveOptions,
    check_names,
    exclusions,
    save_arguments,
    with_listed_exclusions,
)
from torchcairn._api.assets import Assets, Layer, add_assets, name_assets
from torchcairn._api.groups import Members, members_of
from torchcairn._native import classes, values, wire
from torchcairn._native.calls import StrPath, call, path_argument, run
from torchcairn._native.choices import Exclusions
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._native.sizes import check_values
from torchcairn._state.live import LibraryFile, with_state
from torchcairn._upstream.compiler import keep_out_of_graphs


def check_metadata(metadata: object) -> None:
    check_values([metadata], "the metadata")
    if not values.is_plain(metadata):
        raise InvalidArgumentError("metadata must be plain values, lists and dicts")


def save_state(
    start: "Callable[[classes.Description], classes.Save | None]",
    state: object,
    members: Members,
    arguments: classes.SaveArguments,
    *,
    metadata: object,
    assets: Sequence[Layer],
    exclude: Exclusions,
    overlap: bool = False,
    keeps_refusals: bool = False,
    prepare: Callable[[], object] = lambda: None,
    files: Sequence[LibraryFile] = (),
    on_missed_asset: Callable[[str], object] | None = None,
) -> Any:
    """Adds `metadata` and `assets` to `arguments`, and returns what `start` does with `state`."""

    def add_extras() -> None:
        prepare()
        check_metadata(metadata)
        call(arguments.set_metadata, wire.encode(metadata))
        if members.rank == 0:
            add_assets(arguments, assets, cleanup, on_missed_asset)
        else:
            name_assets(arguments, assets)

    with contextlib.ExitStack() as cleanup:
        running, _ = with_state(
            start,
            state,
            restoring=False,
            exclude=exclude,
            is_collective=members.group is not None,
            keeps_refusals=keeps_refusals,
            prepare=add_extras,
            files=files,
        )
    if overlap and running is not None:
        _guard_optimizer_steps()
        for key, earlier in list(_copying.items()):
            if call(earlier.done):
                _copying.pop(key, None)
        _copying[id(running)] = running
    return running


def _save_to(
    method: Callable[..., Any],
    path: StrPath,
    state: object,
    options: Mapping[str, Any],
    **extras: Any,
) -> Any:
    check_names(options, SaveOptions)
    options = with_listed_exclusions(options)
    members = members_of(options, collective=True)
    arguments = save_arguments(members, {**options, "overlap": extras.get("overlap")})
    encoded = path_argument(path)
    return save_state(
        lambda live: run(method, live, encoded, arguments),
        state,
        members,
        arguments,
        exclude=exclusions(options),
        **extras,
    )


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
    _save_to(classes.Save.now, path, state, options, metadata=metadata, assets=[Layer(assets)])


class SaveHandle:
    """A save in the background. Dropping this does not stop it, and a normal exit waits for it."""

    def __init__(self, running: classes.Save, path: StrPath) -> None:
        self._running, self._path = running, os.fspath(path)
        self._removals: list[classes.Save] = []  # That were given this as `after`.

    def __repr__(self) -> str:
        return f"<SaveHandle of {self._path!r}, {'ended' if self.done() else 'under way'}>"

    def wait(self) -> None:
        """Returns when the checkpoint is durable, or raises why it is not."""
        wait_for_snapshots()
        run(self._running.wait)
        for removal in self._removals:
            run(removal.wait)

    def _succeeds(self) -> bool:
        """Waits. A failure is still for wait() to raise, or else fails the exit."""
        return run(self._running.succeeds)

    def done(self) -> bool:
        """Whether wait() would return or raise at once."""
        if not call(self._running.done):
            return False
        call(classes.Save.end_finished_loans)
        return all(call(it.done) for it in self._removals)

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
    extras = {"metadata": metadata, "assets": [Layer(assets)], "overlap": overlap}
    return SaveHandle(_save_to(classes.Save.in_background, path, state, options, **extras), path)


# Overlapped saves that may still be copying.
_copying: dict[int, classes.Save] = {}


def wait_for_snapshots(*_: object) -> None:
    for key in list(_copying):
        _wait_for_snapshot(key)


def _wait_for_snapshot(key: int) -> None:
    # Threads and signal handlers may wait side by side.
    if (copying := _copying.get(key)) is not None:
        run(copying.wait_for_snapshot)
        call(classes.Save.end_finished_loans)
        _copying.pop(key, None)


keep_out_of_graphs(_wait_for_snapshot)


@functools.cache
def _guard_optimizer_steps() -> None:
    register_optimizer_step_pre_hook(wait_for_snapshots)
