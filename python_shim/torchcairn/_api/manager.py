"""Manager. Its decisions are all made in plugin/training/ and plugin/run/."""

import contextlib
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from typing_extensions import Self, Unpack

from torchcairn._api import exiting
from torchcairn._api.arguments import (
    MatchOptions,
    SaveOptions,
    check_names,
    exclusions,
    restore_arguments,
    save_arguments,
    with_listed_exclusions,
)
from torchcairn._api.assets import Assets, Layer
from torchcairn._api.groups import members_of
from torchcairn._api.metrics import Metrics, SaveCost, as_floats
from torchcairn._api.offers import NOTHING, Offer
from torchcairn._api.preparing import Preparation
from torchcairn._api.saving import save_state, wait_for_snapshots
from torchcairn._api.signals import (
    left_to_python,
    protect_workers,
    refuse_running_workers,
    signal_numbers,
)
from torchcairn._api.status import Status
from torchcairn._api.turns import Turns
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, call, path_argument, run, with_options
from torchcairn._native.constants import Closing, LoopAction, Need
from torchcairn._native.errors import (
    CheckpointError,
    InvalidArgumentError,
    NotFoundError,
    UnsupportedError,
)
from torchcairn._state.live import with_state
from torchcairn._state.restoration import Restoration
from torchcairn._upstream.process_groups import StoreGroup, gloo_group_beside


class Manager:
    """Saves, prunes and resumes the steps of one run, each in `<directory>/<step>/`.

    `state` is held live. Without a directory it takes one from TORCHCAIRN_ROOT. If that is
    not set, an `optional` one does nothing. With torch.distributed initialised it is collective,
    unless `local` or `read_only`. docs/guides/manager.md explains the options.

    With a `node_directory`, every step goes to `copies` of the nodes' own memories or disks, and
    the first at or past each multiple of `persist_every` goes on to `directory`.

    Any thread may call it. A signal handler that interrupts a save or restore may call all but
    another save or restore.
    """

    # For a library's run: the prefix of its steps, and the file that the library writes last.
    _naming: tuple[str | None, str] = None, ""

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
        overhead: float | None = None,
        on_commit: Callable[[SaveCost], object] | None = None,
        save_on_sigterm: bool = False,
        save_on_signals: int | Iterable[int] = (),
        resume: bool | None = None,
        overwrite: bool = False,
        read_only: bool = False,
        background: bool = True,
        overlap: bool = False,
        reuse: bool = False,
        deltas: bool = False,
        node_directory: StrPath | None = None,
        copies: int | None = None,
        persist_every: int | None = None,
        optional: bool = False,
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
        self._overlap, self._metric = overlap, metric
        self._offered = NOTHING  # For the last new step. Only its number stays once it is saved.
        self._saved_in_part = NOTHING  # What a step that lacks a refused object was saved with.
        if not (on_commit is None or callable(on_commit)):
            raise InvalidArgumentError(f"on_commit takes a function, not {on_commit!r}")
        self._on_commit = on_commit
        self._unannounced: deque[SaveCost] = deque()
        check_names(options, SaveOptions)
        options = with_listed_exclusions(options)
        self._exclude = exclusions(options)
        # Only to keep it alive. torch.distributed does that for its own groups.
        self._group = group if isinstance(group := options.get("group"), StoreGroup) else None
        self._members = members_of(options, collective=not read_only)
        signals = signal_numbers(save_on_signals)
        for_saves = save_arguments(self._members, {**options, "overlap": overlap})
        arguments = with_options(
            classes.ManagerArguments(for_saves),
            keep_last=keep_last,
            keep_period=keep_period,
            keep_best=keep_best,
            metric=metric,
            mode=mode,
            every_steps=every_steps,
            every_seconds=every_seconds,
            save_on_sigterm=save_on_sigterm,
            save_on_signals=signals,
            resume=resume,
            overwrite=overwrite,
            read_only=read_only,
            background=background,
            reuse=reuse,
            deltas=deltas,
            node_directory=node_directory,
            copies=copies,
            persist_every=persist_every,
            optional=optional,
            overhead=overhead,
        )
        if self._naming[0] is None:
            refuse_running_workers(signals, with_sigterm=save_on_sigterm)
        place = None if directory is None else path_argument(directory)
        transport = None
        name, rank, size = self._members
        if node_directory is not None and name and size > 1:
            transport = gloo_group_beside(name, rank, size, run(arguments.name_transport))
        # The core checks the state before it opens anything. A reader's is never saved.
        self._core, _ = with_state(
            lambda live: run(
                arguments.open,
                place,
                transport.group_name if transport else None,
                live,
                *self._naming,
            ),
            {} if read_only else state,
            restoring=False,
            exclude=self._exclude,
            is_collective=self._members.group is not None,
            is_check=True,
        )
        path = wire.decode(call(self._core.directory))
        self.directory: str | None = None if path is None else os.fsdecode(path)
        self._signals = call(self._core.signals)
        self._end_protection = protect_workers(self, self._signals)
        (exiting.close_at_exit if read_only else exiting.close_early_at_exit)(self)
        takes_snapshots = background and not read_only and path is not None
        self._preparation = (
            Preparation(self._core, state, self._exclude, is_paced=overhead is not None)
            if takes_snapshots
            else None
        )

    def restore(
        self, step: int | None = None, *, strict: bool = True, **options: Unpack[MatchOptions]
    ) -> int | None:
        """Restores `step`, or else the furthest sound checkpoint. Returns its step, or None.

        After a recovery checkpoint this is the last finished epoch, and `recovery` says the rest.
        """
        number = None if step is None else operator.index(step)
        return self._turns.take(lambda: self._restore(number, strict, options))

    def _restore(self, step: int | None, strict: bool, options: MatchOptions) -> int | None:
        check_names(options, MatchOptions)
        options = with_listed_exclusions(options)
        # The core adds its own group.
        alone = self._members._replace(group=None)
        exclude = self._exclude + exclusions(options)

        def restore(live: classes.Description) -> "tuple[classes.Restored, int] | None":
            chosen = {**options, "strict": strict, "exclude": exclude}
            with restore_arguments(alone, chosen) as arguments:
                return run(self._core.restore, live, arguments, step)

        if step is not None:
            self._check_unsaved_step()
            if run(self._core.unsaved_best_is_due):
                self._save()
        wait_for_snapshots()
        found, live = with_state(
            restore,
            self.state,
            restoring=True,
            exclude=exclude,
            is_collective=self._members.group is not None,
        )
        self._restore_options = strict, options
        self._saved_in_part = NOTHING
        if found is None:
            return None
        self._offered = Offer(found[1])
        self.status = Status(Restoration(found[0], live))
        run(self._core.finish_restore)
        return found[1]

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

        Metrics for the step that was last saved are added to it. Raises the failure of an earlier
        background save.
        """
        number, force = operator.index(step), bool(force)

        def save_if_due() -> bool:
            is_late = number <= self._offered.step and number == run(self._core.furthest)
            has_extras = metadata is not None or bool(assets)
            offer = Offer(number, metrics, metadata, (Layer(assets),) if assets else ())
            if self._is_due(number, metrics, force, has_extras=has_extras):
                self._save(offer.after(self._offered))
                if not is_late:
                    self._offered = Offer(number)
                return True
            if not is_late:
                self._offered = Offer(number).after(self._offered)  # Even if the offer is refused.
                self._offered = offer.postponed().after(self._offered)
            return False

        has_saved = self._turns.take(save_if_due)
        self._announce()
        if has_saved:
            call(self._core.raise_missed_assets)
        return has_saved

    def _is_due(
        self, step: int, metrics: Metrics, force: bool, *, has_extras: bool = False
    ) -> bool:
        """Reads a metric only if need be, since that waits for the device."""
        has_metric = isinstance(metrics, Mapping) and metrics.get(self._metric or "") is not None
        is_small = abs(step) < 2**63  # Otherwise step_is_due() names the argument.
        need = call(self._core.offer_step, step, force, has_metric) if is_small else Need.CALL
        if need == Need.NOTHING:
            return False

        def is_due(force: bool, has_metric: bool, numbers: dict[str, float]) -> bool:
            return run(
                self._core.step_is_due,
                step=step,
                force=force,
                has_metric=has_metric,
                metrics=numbers,
                has_extras=has_extras,
            )

        try:
            numbers = as_floats(metrics) if need == Need.METRICS else {}
        except InvalidArgumentError:
            if is_due(force=True, has_metric=False, numbers={}):
                return True  # The save tells all ranks.
            raise
        return is_due(force, has_metric, numbers)

    def _announce(self) -> None:
        """Outside the turn, since the program's code may call the manager."""
        if self._on_commit is not None:
            self._unannounced.extend(self._commits(only_new=True))
            while self._unannounced:  # If the callback raises, the others wait for the next call.
                self._on_commit(self._unannounced.popleft())
        self._hand_on_signals()

    def _commits(self, *, only_new: bool) -> list[SaveCost]:
        return [SaveCost(*row) for row in wire.decode(call(self._core.commits, only_new))]

    def _hand_on_signals(self) -> None:
        if self._signals:
            call(self._core.hand_on_signals, left_to_python(self._signals))

    def _leave_if_preempted(self) -> None:
        if (code := call(self._core.take_exit_code)) is not None:
            raise SystemExit(code)

    def save_recovery(self, epoch: int, batch: int, *, force: bool = True) -> bool:
        """Saves a point inside an epoch. Without `force`, only by time, overhead or a signal."""
        epoch, batch, force = operator.index(epoch), operator.index(batch), bool(force)

        def save_if_due() -> bool:
            if is_due := run(self._core.recovery_is_due, epoch=epoch, batch=batch, force=force):
                self._save()
            return is_due

        has_saved = self._turns.take(save_if_due)
        self._announce()
        return has_saved

    def _save(self, offer: Offer = NOTHING) -> None:
        """Makes the save that the core has just said is due."""
        _, metrics, metadata, assets = offer
        self._preparation = None
        if not call(self._core.only_extras_are_due):
            offer = offer.after(self._saved_in_part)
            metadata = self._metadata if offer.metadata is None else offer.metadata
            assets = (Layer(self._assets), *offer.assets)

        def attempt(method: Callable[..., Any], **options: Any) -> None:
            extras, numbers = classes.SaveArguments(classes.IoArguments(), None), dict[str, float]()
            save_state(
                lambda live: run(method, live, extras, metrics=numbers),
                self.state,
                self._members,
                extras,
                metadata=metadata,
                assets=assets,
                exclude=self._exclude,
                # Inside the save, so that all ranks hear of an error.
                prepare=lambda: numbers.update(as_floats(metrics)),
                on_missed_asset=lambda reason: call(self._core.add_missed_asset, reason),
                **options,
            )

        try:
            attempt(self._core.save, overlap=self._overlap)
        except UnsupportedError as refusal:
            call(self._core.forget_missed_assets)
            try:
                attempt(self._core.save_what_can_be_stored, keeps_refusals=True)
            except CheckpointError:
                raise refusal from refusal.__cause__
            if offer.step != NOTHING.step:  # A retry replaces the step. The core has its metrics.
                self._saved_in_part = offer._replace(metrics=None).postponed()
                self._offered = Offer(offer.step)
            message = f"{refusal}. The step was saved without it, and no other step was deleted"
            try:
                call(self._core.raise_missed_assets)
            except InvalidArgumentError as missed:
                message += f". Also, {missed}"
            raise UnsupportedError(message) from refusal.__cause__
        call(self._core.end_stall)

    def report(self, metrics: Metrics) -> None:
        """Adds metrics to the epoch under way, or to the next step that is saved."""
        run(self._core.report, metrics=as_floats(metrics))

    def epochs(self, count: int | None, *, name: str = "epoch") -> Iterator[int]:
        """Yields the epochs that are left of `count`, resuming first and saving after each.

        None counts for ever. Loops that nest or follow each other need different names.
        """
        limit = None if count is None else operator.index(count)
        loop = call(classes.EpochLoop, self._core, count=limit, name=name)

        def next_action() -> int:
            self._offered = NOTHING
            action = run(loop.next)
            if action == LoopAction.SAVE:
                self._save()
            return action

        try:
            while (action := self._turns.take(next_action)) != LoopAction.END:
                if action == LoopAction.RESTORE:
                    self.restore(strict=self._restore_options[0], **self._restore_options[1])
                elif action == LoopAction.RUN_EPOCH:
                    self._announce()
                    yield call(loop.epoch)
        finally:
            run(loop.leave)
        self._announce()
        self._leave_if_preempted()

    @property
    def should_stop(self) -> bool:
        """Whether a signal has come and been answered with a checkpoint. The same on all ranks.

        If the program never asks, the end of epochs() or close() then raises SystemExit.
        """
        return call(self._core.should_stop)

    @property
    def last_commit(self) -> SaveCost | None:
        """The cost of the last save that has committed. It waits for nothing."""
        return next(iter(self._commits(only_new=False)), None)

    @property
    def recovery(self) -> tuple[int, int] | None:
        """The (epoch, batch) that the run resumed from, until that epoch is over."""
        return run(self._core.recovery)

    def steps(self) -> list[int]:
        """The committed steps, in order. Like those below, it waits for saving and pruning."""
        return run(self._core.steps)

    def latest_step(self) -> int | None:
        return run(self._core.latest_step)

    def best_step(self) -> int | None:
        return run(self._core.best_step)

    def best_metric(self) -> float | None:
        return run(self._core.best_metric)

    def last_finite_step(self) -> int | None:
        """The latest whose parameters have not turned to NaN or infinity."""
        return run(self._core.last_finite_step)

    def path(self, step: int | None) -> str:
        """The step's checkpoint, for load() and the like. It takes what best_step() returns."""
        if step is None:
            raise NotFoundError("the run has no such step yet, or none with its metric")
        return os.fsdecode(wire.decode(run(self._core.path, step=operator.index(step))))

    def wait_for_snapshot(self) -> None:
        """With `overlap`, returns when parameters may change outside an optimizer step."""
        wait_for_snapshots()

    def wait(self) -> None:
        """Waits for saving, pruning and copying from the nodes. Raises if a save has failed."""
        wait_for_snapshots()
        run(self._core.wait)
        self._announce()

    def close(self) -> None:
        """Saves the last step if it was not due, copies the newest from the nodes, and waits."""
        closing = exiting.manner_of_closing()
        wait_for_snapshots()
        try:
            if closing != Closing.UNWINDING and not self._turns.is_interrupted():
                self._turns.take(lambda: self._save_last_step(closing))
        finally:
            try:
                run(self._core.close, closing)
            finally:
                self._end_protection()
        self._announce()
        call(self._core.raise_missed_assets)
        if closing != Closing.UNWINDING:
            self._leave_if_preempted()

    def _save_last_step(self, closing: int) -> None:
        self._check_unsaved_step()
        if run(self._core.last_step_is_due, closing):
            self._save(self._offered)

    def _check_unsaved_step(self) -> None:
        if run(self._core.has_unsaved_step):
            with contextlib.suppress(Exception):  # The core has heard of it, and logs it.
                with_state(
                    lambda live: run(self._core.check_unsaved_step, live),
                    self.state,
                    restoring=False,
                    exclude=self._exclude,
                    is_collective=True,
                    is_check=True,
                )

    def __repr__(self) -> str:
        """It waits for nothing, so it does not list the steps."""
        keys = f" with {list(self.state)}" if isinstance(self.state, Mapping) else ""
        place = "no directory" if self.directory is None else repr(self.directory)
        return f"<Manager of {place}{keys}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
