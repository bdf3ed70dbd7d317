"""A run whose steps a library names, saves and loads, each in its own time."""

import contextlib
import dataclasses
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torchcairn._api.arguments import restore_arguments
from torchcairn._api.drafts import Draft
from torchcairn._api.groups import members_of
from torchcairn._api.loading import verify
from torchcairn._api.manager import Manager
from torchcairn._api.metrics import SaveCost
from torchcairn._api.restoring import restore
from torchcairn._api.runs import copy
from torchcairn._api.saving import SaveHandle, wait_for_snapshots
from torchcairn._api.series import standing
from torchcairn._api.status import Status
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, call, path_argument, run
from torchcairn._native.errors import CorruptionError, MismatchError
from torchcairn._state.live import with_state
from torchcairn._state.restoration import Restoration

# What only a run takes, beside the options of a save.
RUN_OPTIONS = (
    *("node_directory", "copies", "persist_every", "reuse", "overwrite"),
    *("save_on_sigterm", "save_on_signals", "overhead", "on_commit"),
)


class Step:
    """A checkpoint that a library is resuming from. The library finds its files in `path`."""

    number: int | None = None

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._scratch = tempfile.TemporaryDirectory(
            prefix="torchcairn-", dir=options.get("node_directory")
        )
        self.origin = self.path = self._folder = str(Path(self._scratch.name, "step"))
        self.metadata: dict[str, Any] = {}
        self.world_size = 0  # For a checkpoint that the library has written itself.
        self.is_damaged = self.has_cast = self._is_checked = False

    @classmethod
    def at(cls, path: StrPath, *, local: bool) -> "Step":
        """All ranks call it together, unless `local`."""
        step = cls({"local": local})
        path = os.fspath(path)
        step._folder = str(Path(step._scratch.name, Path(path).name or "step"))
        is_ours = standing(path) == "committed"
        step._take(path, step._show(path, wants_data=False) if is_ours else [path, None, 0])
        return step

    @property
    def entries(self) -> list[str]:
        """The keys at the top that were saved from live objects."""
        return list(self.metadata.get("entries") or ())

    def restore(self, state: dict[str, Any], *, strict: bool = True, **options: Any) -> Status:
        """Without `strict`, keys may be missing or unused, as for load_state_dict()."""
        options = {"select": list(state), "cast": True, "strict": strict, **options}
        with self._noting_damage():
            status = self._restore(state, options)
        return self._checked(status, is_needed=not strict)

    def restore_weights(self, model: object, **options: Any) -> None:
        """From the file that the library would read, under the names that it has published."""
        is_ours = standing(self.path) == "committed"
        state, keys = ({"model": model}, ["model"]) if is_ours else (model, None)
        with self._noting_damage():
            self._checked(
                restore(self.path, state, select=keys, cast=True, local=True, **options),
                is_needed=True,
            )

    def _checked(self, status: Status, *, is_needed: bool) -> Status:
        if wire.decode(call(status._outcome.mismatched)) or (is_needed and not status.restored):
            raise MismatchError(f"{self.origin!r} does not fit the state:\n{status}")
        call(status._outcome.drop_pending)
        self.has_cast |= bool(wire.decode(call(status._outcome.cast)))
        return status

    def fetch(self) -> None:
        """Brings the large files to `path` too, if the step is on no disk of this machine."""
        if self.path == self._folder and self.world_size and not self._is_checked:
            with self._noting_damage():
                self._fetch()
            self._is_checked = True

    def verify(self) -> None:
        """Before the library reads the large files itself."""
        self.fetch()
        if self.world_size and not self._is_checked:
            with self._noting_damage():
                verify(self.path)
            self._is_checked = True

    def close(self) -> None:
        """Removes what has been fetched."""
        self._scratch.cleanup()

    def _take(self, origin: str, shown: list[Any]) -> None:
        path, metadata, self.world_size = shown
        self.origin, self.path = origin, os.fsdecode(path)
        if not self.world_size and "://" in self.path:
            copy(self.path, self._folder)
            self.path = self._folder
        elif self.path != self._folder and "://" not in origin:
            self.path = origin  # As the user has spelt it.
        if self.world_size and not (isinstance(metadata, dict) and "entries" in metadata):
            raise MismatchError(f"no trainer wrote {origin!r}. Use torchcairn.restore()")
        self.metadata = metadata or {}

    def _show(self, path: str, *, wants_data: bool) -> Any:
        with restore_arguments(members_of(self._options, collective=True), {}) as arguments:
            places = path_argument(path), arguments, os.fsencode(self._folder)
            return wire.decode(run(classes.Series.show_files, *places, wants_data))

    def _fetch(self) -> None:
        self._show(self.origin, wants_data=True)

    def _restore(self, state: dict[str, Any], options: dict[str, Any]) -> Status:
        return restore(self.origin, state, **options, **self._options)

    @contextlib.contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except CorruptionError:
            self.is_damaged = True
            raise


class _StepOfRun(Step):
    def __init__(self, owner: "LibraryRun") -> None:
        super().__init__(owner.options)
        self._owner = owner

    def _fetch(self) -> None:
        run(self._owner._core.fetch_data, os.fsencode(self._folder))

    def _restore(self, state: dict[str, Any], options: dict[str, Any]) -> Status:
        def restore_part(live: classes.Description) -> Any:
            alone = self._owner._members._replace(group=None)  # The core adds its own group.
            with restore_arguments(alone, options) as arguments:
                return run(self._owner._core.restore_part, live, arguments)

        wait_for_snapshots()
        is_collective = self._owner._members.group is not None
        found = with_state(
            restore_part,
            state,
            restoring=True,
            exclude=self._owner._exclude,
            is_collective=is_collective,
        )
        return Status(Restoration(*found))


class LibraryRun(Manager):
    """Its steps are `<prefix><number>`. Without a prefix, each save says what its step is called.

    `marker` is the file that the library writes last into a step of its own.
    """

    def __init__(
        self, directory: StrPath, prefix: str, marker: str, options: Mapping[str, Any]
    ) -> None:
        self._naming, self.options, self.path_given = (
            (prefix, marker),
            options,
            os.fspath(directory),
        )
        self._logged: SaveCost | None = None
        super().__init__(directory, {}, **options)

    @property
    def furthest(self) -> int | None:
        """The step that the next save continues."""
        return run(self._core.furthest)

    def path_of(self, step: int) -> str:
        return os.path.join(self.path_given, f"{self._naming[0]}{step}")  # noqa: PTH118 - Or a URL.

    def number_of(self, path: StrPath) -> int | None:
        """None unless it is the path of one of this run's steps."""
        parent, name = os.path.split(os.fspath(path).rstrip("/"))
        number = name.removeprefix(self._naming[0] or "")
        is_here = os.path.realpath(parent) == os.path.realpath(self.path_given)
        is_named_so = number.isdecimal() and name == f"{self._naming[0]}{int(number)}"
        return int(number) if is_here and is_named_so else None

    def choose(self, step: int | None = None, *, before: int | None = None) -> Step | None:
        """Saves go on from that step, or else the furthest below `before` with sound assets."""
        chosen = _StepOfRun(self)
        shown = wire.decode(run(self._core.choose, step, before, os.fsencode(chosen._folder)))
        if shown is None:
            return None
        chosen.number = number = self.furthest or 0
        if os.fsdecode(shown[0]) == chosen._folder:  # A subclass may read the number off the name.
            named = Path(chosen._scratch.name, f"{self._naming[0]}{number}")
            if Path(chosen._folder).exists():
                Path(chosen._folder).rename(named)
            shown[0] = chosen._folder = str(named)
        chosen._take(self.path_of(number), shown)
        return chosen

    def is_save_called_for(self, step: int) -> bool:
        """By a signal, or by `overhead`. All ranks ask at each step."""
        may_be = bool(self._signals) or self.options.get("overhead") is not None
        return may_be and self.furthest != step and self._is_due(step, None, False)

    @contextlib.contextmanager
    def stalling(self) -> Iterator[None]:
        """Around the library's own work for a save, so that this counts too."""
        call(self._core.begin_stall)
        try:
            yield
        finally:
            call(self._core.end_stall)

    def add_cost(self, step: int, save: SaveHandle) -> None:
        """For a save that was not made by write()."""
        call(self._core.add_cost, step, save._running)

    def cost_to_log(self) -> dict[str, float]:
        """That of the last commit, once."""
        cost, before = self.last_commit, self._logged
        self._logged = cost
        fields = dataclasses.asdict(cost) if cost and cost != before else {}
        return {f"checkpoint/{name}": it for name, it in fields.items() if name != "is_recovery"}

    def write(self, step: int, draft: Draft, **wishes: Any) -> SaveHandle | None:
        """`wishes` are those of ManagerCore::save(). None if the save has ended already."""
        extras = classes.SaveArguments(classes.IoArguments(), None)
        call(extras.set_wishes, **wishes)
        self._is_due(step, None, force=True)
        metrics = draft.metadata.get("metrics", {})
        running = draft.hand_to(
            lambda live: run(self._core.save, live, extras, metrics=metrics),
            extras,
            self._members,
            self.options,
        )
        call(self._core.end_stall)
        return None if running is None else SaveHandle(running, self.path_of(step))

    def leave_if_stopped(self) -> None:
        """Ends the process as the signal would have, once that has been answered."""
        self._announce()
        self._leave_if_preempted()

    def _hand_on_signals(self) -> None:
        if self._naming[0]:  # Lightning's handler would wait for ranks that have had no signal.
            super()._hand_on_signals()


def is_sigterm_fatal() -> bool:
    """A program with a handler of its own has its own plans for it."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
