"""restore() and warm_start()."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from torchcairn._api.arguments import (
    RestoreOptions,
    check_names,
    exclusions,
    restore_arguments,
    with_listed_exclusions,
)
from torchcairn._api.groups import members_of
from torchcairn._api.saving import wait_for_snapshots
from torchcairn._api.status import Status
from torchcairn._formats.opening import unpickle_if_needed
from torchcairn._native import classes
from torchcairn._native.calls import StrPath, call, path_argument, run
from torchcairn._state.live import Live, with_state
from torchcairn._state.restoration import Restoration


def _restore_from(
    method: Callable[[classes.Source], Any],
    path: StrPath,
    state: object,
    options: RestoreOptions,
    **more: object,
) -> tuple[Any, Live]:
    check_names(options, RestoreOptions)
    options = with_listed_exclusions(options)
    members = members_of(options, collective=False)
    arguments = restore_arguments(members, {**options, **more})
    source = classes.Source(path_argument(path))
    wait_for_snapshots()
    return with_state(
        lambda live: run(method(source), live, arguments),
        state,
        restoring=True,
        exclude=exclusions(options),
        is_collective=members.group is not None,
        prepare=lambda: unpickle_if_needed(source),
    )


def restore_state(path: StrPath, state: object, options: RestoreOptions, **more: object) -> Status:
    return Status(Restoration(*_restore_from(lambda it: it.restore, path, state, options, **more)))


def restore(
    path: StrPath, state: object, *, strict: bool = True, **options: Unpack[RestoreOptions]
) -> Status:
    """Restores `state` in place, verifying every byte that it reads.

    If `strict`, anything missing, unused or mismatched raises MismatchError before anything has
    changed. Otherwise what matches is restored, and the status lists the rest.
    """
    return restore_state(path, state, options, strict=strict)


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
    found, live = _restore_from(lambda it: it.warm_start, path, model, options, strict=False)
    restored, *progress = found
    is_logged = not call(restored[0].is_complete)  # C++ has warned of the keys that it skipped.
    # A layer that is added later, such as a new head, is meant to be new.
    status = Status(Restoration(restored, live)).drop_pending()
    if is_logged:
        status.expect_partial()
    return WarmStart(status, *([None] * 3 if reset else progress))
