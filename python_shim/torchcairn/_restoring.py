"""restore() and warm_start()."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from typing_extensions import Unpack

from torchcairn import _native
from torchcairn._applying import Restoration
from torchcairn._distributed import ProcessGroup, membership
from torchcairn._errors import CheckpointError, to_native
from torchcairn._graph import Description
from torchcairn._native import StrPath
from torchcairn._pickled import open_pickled
from torchcairn._request import Select, call_with_state, select_argument
from torchcairn._saving import wait_for_snapshots
from torchcairn._status import Status


class MatchOptions(TypedDict, total=False):
    """docs/python.md explains each."""

    select: Select
    rename: Mapping[str, str] | None
    cast: bool
    device: str | torch.device | None
    broadcast: bool


class RestoreOptions(MatchOptions, total=False):
    group: ProcessGroup | None
    local: bool
    timeout: float
    memory_budget: int
    threads: int


def match_arguments(options: MatchOptions, known: type = MatchOptions) -> dict[str, Any]:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return {**options, "select": select_argument(options.get("select"))}


def _call(
    op: str, path: StrPath, state: object, options: RestoreOptions, **more: object
) -> tuple[_native.Reply, Description]:
    arguments = {
        **match_arguments(options, RestoreOptions),
        **membership(options.get("group"), local=options.get("local", False), collective=False),
        **more,
        "path": _native.path_argument(path),
    }
    wait_for_snapshots()
    try:
        opened = open_pickled(arguments["path"])
    except CheckpointError as error:
        # The op raises it, on every rank of a group.
        opened, arguments["failure"] = None, to_native(error)
    return call_with_state(op, state, arguments, restoring=True, subject=opened)


def start_restoration(
    path: StrPath, state: object, options: RestoreOptions, **more: object
) -> Restoration:
    reply, live = _call("_restore", path, state, options, **more)
    return Restoration.finish(reply, reply.value, live, cast=options.get("cast", False))


def restore(
    path: StrPath, state: object, *, strict: bool = True, **options: Unpack[RestoreOptions]
) -> Status:
    """Restores `state` in place, verifying every byte that it reads.

    If `strict`, anything missing, unused or mismatched raises MismatchError before anything has
    changed. Otherwise what matches is restored, and the status lists the rest.
    """
    return start_restoration(path, state, options, strict=strict).status()


@dataclass(frozen=True)
class WarmStart:
    """What was restored, and where the other run stood. None where it did not say."""

    status: Status
    epoch: int | None
    learning_rate: float | None
    best_metric: float | None


def warm_start(
    path: StrPath, model: object, *, reset: bool = False, **options: Unpack[RestoreOptions]
) -> WarmStart:
    """Restores another run's inference weights into `model`, skipping those that do not fit.

    `path` is a checkpoint, or a manager's directory for its latest step. `select` names other
    weights. With `reset`, the epoch, learning rate and best metric come back as None.
    """
    reply, live = _call("_warm_start", path, model, options, strict=False)
    results, *progress = reply.value
    restoration = Restoration.finish(reply, results, live, cast=options.get("cast", False))
    # A layer that is added later, such as a new head, is meant to be new.
    status = restoration.status().drop_pending()
    if not results["complete"]:
        status.expect_partial()  # The skipped keys have been logged.
    return WarmStart(status, *([None] * 3 if reset else progress))
