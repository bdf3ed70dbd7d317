"""Manager. Its decisions are all made in plugin/manager/."""

import atexit
import operator
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal, SupportsFloat

from typing_extensions import Self, Unpack

from torchcairn import _native
from torchcairn._applying import Restoration
from torchcairn._assets import Assets
from torchcairn._errors import CheckpointError, InvalidArgumentError, NotFoundError
from torchcairn._native import StrPath
from torchcairn._request import call_with_state
from torchcairn._restoring import MatchOptions, match_arguments
from torchcairn._saving import SaveOptions, call_save, save_arguments, wait_for_snapshots
from torchcairn._status import Status

Metrics = Mapping[str, SupportsFloat] | None


class Manager:
    """Saves, prunes and resumes the steps of one run, each in `<directory>/<step>/`.

    `state` is held live. Without a directory it takes one from TORCHCAIRN_ROOT, or else does
    nothing. With torch.distributed initialised it is collective, unless `local` or `read_only`.
    docs/manager.md explains the options.
    """

    def __init__(
        self,
        directory: StrPath | None,
        state: object,
        *,
        keep_last: int | None = None,
        keep_period: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        save_on_sigterm: bool = False,
        resume: bool | None = None,
        overwrite: bool = False,
        read_only: bool = False,
        background: bool = True,
        overlap: bool = False,
        reuse: bool = False,
        metadata: object = None,
        assets: Assets = None,
        **options: Unpack[SaveOptions],
    ) -> None:
        self.state = state
        self.status: Status | None = None  # Of the last restore.
        self._metadata = metadata
        self._assets = assets
        self._restore_options: tuple[bool, MatchOptions] = True, {}
        self._shared = {**save_arguments(options), "overlap": overlap}
        if read_only and options.get("group") is None:
            self._shared["group"] = None
        reply = _native.call(
            "_run_open",
            {
                **self._shared,
                "directory": None if directory is None else _native.path_argument(directory),
                "keep_last": keep_last,
                "keep_period": keep_period,
                "keep_best": keep_best,
                "metric": metric,
                "mode": mode,
                "every_steps": every_steps,
                "every_seconds": every_seconds,
                "save_on_sigterm": save_on_sigterm,
                "resume": resume,
                "overwrite": overwrite,
                "read_only": read_only,
                "background": background,
                "reuse": reuse,
            },
        )
        self._run = reply.handle
        self.directory: str | None = None if reply.value is None else os.fsdecode(reply.value)
        _open_managers.add(self)

    def _call(self, verb: str, **arguments: object) -> Any:
        return _native.call(f"_run_{verb}", arguments, subject=self._run).value

    def restore(
        self, step: int | None = None, *, strict: bool = True, **options: Unpack[MatchOptions]
    ) -> int | None:
        """Restores `step`, or else the furthest sound checkpoint. Returns its step, or None.

        After a recovery checkpoint this is the last finished epoch, and `recovery` says the rest.
        """
        number = None if step is None else operator.index(step)
        self._restore_options = strict, options
        arguments = {**self._shared, **match_arguments(options), "strict": strict, "step": number}
        wait_for_snapshots()
        reply, live = call_with_state(
            "_run_restore", self.state, arguments, restoring=True, subject=self._run
        )
        if reply.value is None:
            return None
        results, restored = reply.value
        self.status = Restoration.finish(
            reply, results, live, cast=options.get("cast", False)
        ).status()
        return int(restored)

    def save(
        self,
        step: int,
        metrics: Metrics = None,
        *,
        force: bool = False,
        metadata: object = None,
        assets: Assets = None,
    ) -> bool:
        """Saves `step` if it is due or `force` is set, and says whether it did.

        Raises the failure of an earlier background save.
        """
        due = self._call("step_is_due", step=operator.index(step), force=bool(force))
        return self._save_if(due, metrics, metadata, assets)

    def save_recovery(self, epoch: int, batch: int, *, force: bool = True) -> bool:
        """Saves a point inside an epoch. Without `force`, only by `every_seconds` or on SIGTERM."""
        epoch, batch = operator.index(epoch), operator.index(batch)
        return self._save_if(
            self._call("recovery_is_due", epoch=epoch, batch=batch, force=bool(force))
        )

    def _save_if(
        self, due: bool, metrics: Metrics = None, metadata: object = None, assets: Assets = None
    ) -> bool:
        if due:
            call_save(
                "_run_save",
                self.state,
                {**self._shared, "metrics": _numbers(metrics)},
                self._metadata if metadata is None else metadata,
                _merged(self._assets, assets),
                subject=self._run,
            )
        return due

    def report(self, metrics: Metrics) -> None:
        """Adds metrics to the epoch under way, or to the next step that is saved."""
        self._call("report", metrics=_numbers(metrics))

    def epochs(self, count: int | None, *, name: str = "epoch") -> Iterator[int]:
        """Yields the epochs that are left of `count`, resuming first and saving after each.

        None counts for ever. Loops that nest or follow each other need different names.
        """
        limit = -1 if count is None else max(operator.index(count), 0)
        if self._call("progress")["needs_first_restore"]:
            self.restore()
        restores_again = self._call("enter_loop", name=name)
        try:
            if restores_again:
                strict, options = self._restore_options
                self.restore(strict=strict, **options)
            while (epoch := self._call("next_round", count=limit)) is not None:
                yield epoch
                self._save_if(self._call("finish_round", is_last=epoch + 1 == limit))
        finally:
            self._call("leave_loop")

    @property
    def should_stop(self) -> bool:
        """Whether SIGTERM has come and been answered with a checkpoint. The same on all ranks."""
        return bool(self._call("progress")["should_stop"])

    @property
    def recovery(self) -> tuple[int, int] | None:
        """The (epoch, batch) that the run resumed from, until that epoch is over."""
        point: tuple[int, int] | None = self._call("progress")["recovery"]
        return point

    def steps(self) -> list[int]:
        """The committed steps, in order. Like those below, it waits for the save in flight."""
        return list(self._call("history")["steps"])

    def latest_step(self) -> int | None:
        step: int | None = self._call("history")["latest_step"]
        return step

    def best_step(self) -> int | None:
        step: int | None = self._call("best")["step"]
        return step

    def best_metric(self) -> float | None:
        metric: float | None = self._call("best")["metric"]
        return metric

    def path(self, step: int | None) -> str:
        """The step's checkpoint, for load() and the like. It takes what best_step() returns."""
        if step is None:
            raise NotFoundError("the run has no such step yet, or none with its metric")
        return os.fsdecode(self._call("path", step=operator.index(step)))

    def wait_for_snapshot(self) -> None:
        """With `overlap`, returns when parameters may change outside an optimizer step."""
        wait_for_snapshots()

    def wait(self) -> None:
        """Returns when the save in flight is durable, or raises why it is not."""
        wait_for_snapshots()
        self._call("wait")

    def close(self) -> None:
        """Waits, and takes no more saves."""
        wait_for_snapshots()
        self._call("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _numbers(metrics: Metrics) -> dict[str, float]:
    try:
        return {
            name: float(value.item() if hasattr(value, "item") else value)
            for name, value in (metrics or {}).items()
            if value is not None
        }
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"metrics must be a dict of numbers: {error}") from None


def _merged(first: Assets, second: Assets) -> Assets:
    named = ({"": assets} if callable(assets) else assets or {} for assets in (first, second))
    return {name: asset for assets in named for name, asset in assets.items()}


_open_managers: "weakref.WeakSet[Manager]" = weakref.WeakSet()


@atexit.register
def _close_managers() -> None:
    for manager in list(_open_managers):
        try:
            manager.close()
        except CheckpointError as error:
            _native.logger.error("the last background save failed: %s", error)
