"""Manager. Its decisions are all made in plugin/manager/."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, SupportsFloat

from typing_extensions import Self, Unpack

from torchcairn import _exiting, _native, _workers
from torchcairn._applying import Restoration
from torchcairn._assets import Assets
from torchcairn._distributed import StoreGroup
from torchcairn._errors import InvalidArgumentError, NotFoundError
from torchcairn._native import StrPath
from torchcairn._request import call_with_state
from torchcairn._restoring import MatchOptions, match_arguments
from torchcairn._saving import SaveOptions, call_save, save_arguments, wait_for_snapshots
from torchcairn._status import Status
from torchcairn._turns import Turns

Metrics = Mapping[str, SupportsFloat] | None


class Manager:
    """Saves, prunes and resumes the steps of one run, each in `<directory>/<step>/`.

    `state` is held live. Without a directory it takes one from TORCHCAIRN_ROOT, or else does
    nothing. With torch.distributed initialised it is collective, unless `local` or `read_only`.
    docs/manager.md explains the options.

    Any thread may call it. A signal handler that interrupts a save or restore may call all but
    another save or restore.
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
        save_on_signals: int | Iterable[int] = (),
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
        self._turns = Turns("the manager")
        self._metadata = metadata
        self._assets = assets
        self._restore_options: tuple[bool, MatchOptions] = True, {}
        self._shared = {**save_arguments(options), "overlap": overlap}
        # torch.distributed keeps its own groups alive, until they are destroyed.
        self._group = group if isinstance(group := options.get("group"), StoreGroup) else None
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
                "save_on_signals": _signal_numbers(save_on_signals),
                "resume": resume,
                "overwrite": overwrite,
                "read_only": read_only,
                "background": background,
                "reuse": reuse,
            },
        )
        self._run = reply.handle
        path, signals = reply.value
        self.directory: str | None = None if path is None else os.fsdecode(path)
        _workers.protect_from(signals)
        _exiting.close_at_exit(self)

    def _call(self, verb: str, **arguments: object) -> Any:
        return _native.call(f"_run_{verb}", arguments, subject=self._run).value

    def restore(
        self, step: int | None = None, *, strict: bool = True, **options: Unpack[MatchOptions]
    ) -> int | None:
        """Restores `step`, or else the furthest sound checkpoint. Returns its step, or None.

        After a recovery checkpoint this is the last finished epoch, and `recovery` says the rest.
        """
        number = None if step is None else operator.index(step)
        return self._turns.take(lambda: self._restore(number, strict, options))

    def _restore(self, step: int | None, strict: bool, options: MatchOptions) -> int | None:
        self._restore_options = strict, options
        arguments = {**self._shared, **match_arguments(options), "strict": strict, "step": step}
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
        question = {"step": operator.index(step), "force": bool(force)}
        return self._save_if("step_is_due", question, metrics, metadata, assets)

    def save_recovery(self, epoch: int, batch: int, *, force: bool = True) -> bool:
        """Saves a point inside an epoch. Without `force`, only by `every_seconds` or a signal."""
        point = {"epoch": operator.index(epoch), "batch": operator.index(batch)}
        return self._save_if("recovery_is_due", {**point, "force": bool(force)})

    def _save_if(
        self,
        is_due: str,
        question: Mapping[str, object],
        metrics: Metrics = None,
        metadata: object = None,
        assets: Assets = None,
    ) -> bool:
        def ask_and_save() -> bool:
            if not self._call(is_due, **question):
                return False
            call_save(
                "_run_save",
                self.state,
                {**self._shared, "metrics": _numbers(metrics)},
                self._metadata if metadata is None else metadata,
                _merged(self._assets, assets),
                subject=self._run,
            )
            return True

        return self._turns.take(ask_and_save)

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
                self._save_if("finish_round", {"is_last": epoch + 1 == limit})
        finally:
            self._call("leave_loop")

    @property
    def should_stop(self) -> bool:
        """Whether a signal has come and been answered with a checkpoint. The same on all ranks."""
        return bool(self._call("should_stop"))

    @property
    def recovery(self) -> tuple[int, int] | None:
        """The (epoch, batch) that the run resumed from, until that epoch is over."""
        point: tuple[int, int] | None = self._call("progress")["recovery"]
        return point

    def steps(self) -> list[int]:
        """The committed steps, in order. Like those below, it waits for saving and pruning."""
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
        """Waits for the save in flight and the pruning. Raises if the save has failed."""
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


def _signal_numbers(signals: int | Iterable[int]) -> list[int]:
    try:
        several = signals if isinstance(signals, Iterable) else [signals]
        if isinstance(signals, bool):
            raise TypeError
        return [int(operator.index(signal)) for signal in several]
    except TypeError:
        raise InvalidArgumentError(
            f"save_on_signals takes one or more signals, such as signal.SIGUSR1, not {signals!r}"
        ) from None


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
