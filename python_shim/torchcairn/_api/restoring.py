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
from torchcairn._formats import library_names
from torchcairn._formats.opening import new_source, open_ahead
from torchcairn._native import classes
from torchcairn._native.calls import StrPath, call, run
from torchcairn._state.live import Live, with_state
from torchcairn._state.restoration import Restoration


def _restore_from(
    method: Callable[[classes.Source], Any],
    path: StrPath,
    state: object,
    options: RestoreOptions,
    *,
    is_warm: bool = False,
    **more: object,
) -> tuple[Any, Live]:
    check_names(options, RestoreOptions)
    options = with_listed_exclusions(options)
    members = members_of(options, collective=False)
    chosen: dict[str, Any] = {**options, **more}
    step = chosen.pop("step", "latest")
    is_renamed = bool(chosen.get("rename"))
    source = new_source(path, step, [] if is_renamed else library_names.parts_wanted_by(state))

    def prepare() -> None:
        open_ahead(source, None if is_renamed else state)
        if not is_renamed:
            names = library_names.names_on_disk(source, state, chosen, is_warm=is_warm)
            chosen.update(rename=names.rename, exclude=chosen["exclude"] + names.exclude)

    def work(live: classes.Description) -> Any:
        with restore_arguments(members, chosen) as arguments:
            return run(method(source), live, arguments)

    wait_for_snapshots()
    return with_state(
        work,
        state,
        restoring=True,
        exclude=exclusions(options),
        is_collective=members.group is not None,
        prepare=prepare,
    )


def restore_state(path: StrPath, state: object, options: RestoreOptions, **more: object) -> Status:
    return Status(
        Restoration(
            *_restore_from(lambda it: it.restore, path, state, options, is_warm=False, **more)
        )
    )


def restore(
    path: StrPath, state: object, *, strict: bool = True, **options: Unpack[RestoreOptions]
) -> Status:
    """Restores `state` in place, verifying every byte that it reads.

    If `strict`, a key that is missing, unused or mismatched raises MismatchError before anything
    has changed. Otherwise what matches is restored, and the status lists the rest. `path` is a
    checkpoint of any format, or a run with a `step`.
    """
    return restore_state(path, state, options, strict=strict)


@dataclass(frozen=True)
class WarmStart:
    """What was restored, and where the other run stood. None where it did not say."""

    status: Status
    epoch: int | None
    learning_rate: float | None
    best_metric: float | None

    def __repr__(self) -> str:
        return (
            f"WarmStart(epoch={self.epoch}, learning_rate={self.learning_rate}, "
            f"best_metric={self.best_metric})\n{self.status!r}"
        )


def warm_start(
    path: StrPath, model: object, *, reset: bool = False, **options: Unpack[RestoreOptions]
) -> WarmStart:
    """Restores another run's inference weights into `model`, in its floating-point types.

    A new head is skipped. If most of the weights would be, it raises MismatchError instead.
    `path` is a checkpoint, or a run with a `step`. `select` names other weights.
    With `reset`, the epoch, learning rate and best metric come back as None.
    """
    found, live = _restore_from(
        lambda it: it.warm_start, path, model, options, is_warm=True, strict=False
    )
    restored, *progress = found
    is_logged = not call(restored[0].is_complete)  # C++ has warned of the keys that it skipped.
    # A layer that is added later, such as a new head, is meant to be new.
    status = Status(Restoration(restored, live)).drop_pending()
    if is_logged:
        status.expect_partial()
    return WarmStart(status, *([None] * 3 if reset else progress))
