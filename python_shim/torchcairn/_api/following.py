"""Follower. Its decisions are all made in plugin/serving/."""

import contextlib
import functools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from typing_extensions import Self

from torchcairn._api import exiting
from torchcairn._api.arguments import restore_arguments
from torchcairn._api.groups import ProcessGroup, members_of
from torchcairn._api.loading import asset_of
from torchcairn._api.served import copies_of
from torchcairn._api.turns import Turns
from torchcairn._native import classes, errors, wire
from torchcairn._native.calls import (
    StrPath,
    call,
    current_device,
    path_argument,
    run,
    while_waiting,
)
from torchcairn._native.choices import listed
from torchcairn._native.constants import Occasion, Verdict


class _Lent(NamedTuple):
    model: Any
    step: int


class Lease(_Lent):
    """A model, and the step whose weights it has until the lease ends. It unpacks into the two."""

    _served: classes.ServedStep

    @functools.cached_property
    def _parts(self) -> Any:
        return wire.decode(call(self._served.fields))

    @property
    def path(self) -> str:
        """The step's checkpoint, which the run may have pruned since."""
        return os.fsdecode(self._parts[0])

    @property
    def metadata(self) -> Any:
        """What was saved with the step as its metadata."""
        return self._parts[1]

    @property
    def metrics(self) -> dict[str, float]:
        """Those that the step had when it was read."""
        return dict(self._parts[2])

    @property
    def assets(self) -> dict[str, int]:
        """The sizes of the step's assets, by name."""
        return dict(self._parts[3])

    def asset(self, name: str) -> Any:
        """As load_asset() gives it. Assets are read with the weights, within `memory_budget`."""
        return asset_of(self._served, name)


class Follower:
    """Serves the weights of a run while it is being trained.

    It keeps two copies of the model. Requests use one while each new step is read and verified into
    the other, and then the two change places. A step that is damaged, does not fit or is deleted
    meanwhile leaves the old weights serving, and is logged once as a warning.

    `model` is a module, a function that makes one, or the path of an AOTInductor package, of which
    `runners` requests can run at once. If the run has steps, one of them serves on return. Any
    thread may call it. docs/guides/serving.md explains the options.

    With a `group`, each rank serves its part of the model. The constructor, refresh() and wait()
    are then collective, and the ranks switch only in those, all or none.
    """

    def __init__(
        self,
        directory: StrPath,
        model: object,
        *,
        step: Literal["latest", "best"] = "latest",
        poll_seconds: float | None = 1,
        select: str | None = None,
        exclude: str | Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        cast: bool = False,
        device: str | torch.device | None = None,
        runners: int = 1,
        memory_budget: int | None = None,
        threads: int | None = None,
        eval: bool = True,
        on_switch: Callable[[Lease], object] | None = None,
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        exclude = listed(exclude)
        if not isinstance(select, str | None) or any(map(callable, [rename, *(exclude or ())])):
            raise errors.InvalidArgumentError(
                "a follower takes one key for select, keys for exclude and a dict for rename"
            )
        options = {"select": select, "exclude": exclude, "rename": rename, "cast": cast}
        options |= {"device": device, "memory_budget": memory_budget, "threads": threads}
        seconds = None if poll_seconds is None else float(poll_seconds)
        members = members_of({"group": group, "local": group is None}, collective=False)
        self._group = group  # A store_group() lasts only as long as something holds it.
        with restore_arguments(members, options | {"timeout": timeout}) as arguments:
            place = path_argument(directory)
            self._core = run(
                classes.Follower.open_run, place, arguments, str(step), seconds, bool(eval)
            )
        self._directory = os.fsdecode(place)
        self._copies = copies_of(self._core, model, runners, options, evaluates=eval)
        self._on_switch = on_switch
        self._turns = Turns("the follower")
        self._closed = threading.Event()
        self._search(Occasion.START)
        polled = weakref.ref(self), self._closed, seconds, current_device()
        self._polling = threading.Thread(target=_poll, args=polled, daemon=True)
        if seconds is not None:
            self._polling.start()
        exiting.close_at_exit(self)

    @contextlib.contextmanager
    def lease(self) -> Iterator[Lease]:
        """Gives the model with one step's weights. Keep it for one request, and leave it unchanged.

        It never waits for a switch. It raises NotFoundError until the run has had a step.
        """
        copy, step, served = call(self._core.acquire)
        try:
            lease = Lease(self._copies[copy].model, step)
            lease._served = served
            yield lease
        finally:
            self._core.release(copy)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Calls the model within a lease, without gradients."""
        with self.lease() as (model, _), torch.no_grad():
            return model(*arguments, **keywords)

    @property
    def step(self) -> int | None:
        """The step that a lease would get now."""
        return call(self._core.step)

    @property
    def last_error(self) -> errors.CheckpointError | None:
        """Why it has last passed over a step, or failed to look for one, until it has recovered."""
        text = call(self._core.last_error)
        return None if text is None else errors.from_native(RuntimeError(text))

    def wait(self, step: int = 0, seconds: float = 600) -> bool:
        """Says whether it serves `step` or a later one within `seconds`.

        If nothing polls, it looks once itself. Closing the follower ends the wait.
        """
        wanted, end = operator.index(step), time.monotonic() + float(seconds)
        if not (self._polling.is_alive() or self._closed.is_set()):
            self.refresh()
        with contextlib.suppress(errors.CancelledError), _until(self._closed):
            while run(self._core.waits_on, wanted, end - time.monotonic()):
                self.refresh()
        return self.step is not None and self.step >= wanted

    def refresh(self, step: int | None = None) -> bool:
        """Looks for a new step now, and says whether it has switched to one.

        Under a group that polls, it reads nothing, and switches if all ranks have read the same
        step by now. With a `step` it switches to that one, or raises why it cannot. It then stays
        there until the next refresh.
        """
        number = None if step is None else operator.index(step)
        if call(self._core.refresh_reads, number is not None):
            return self._search(Occasion.ASKED, number)
        return self._announce(run(self._core.switch_if_read))

    def close(self) -> None:
        """Stops looking for new steps. The last one goes on serving."""
        self._closed.set()
        if self._polling.is_alive() and self._polling is not threading.current_thread():
            self._polling.join()
        if self._group is not None:
            run(self._core.close)

    def _search(self, occasion: int, step: int | None = None) -> bool:
        def search() -> bool:
            run(self._core.begin, occasion, step)
            verdict = Verdict.AGAIN
            while verdict == Verdict.AGAIN:
                run(self._core.look)
                while (copy := run(self._core.next)) is not None:
                    run(self._core.finish, self._fill(copy))
                verdict = run(self._core.agree)
            return self._announce(verdict == Verdict.SWITCH)

        return self._turns.take(search)

    def _fill(self, copy: int) -> str | None:
        try:
            self._copies[copy].fill(self._core)
        except Exception as error:  # noqa: BLE001 - The core reports it.
            return errors.to_native(error)
        return None

    def _announce(self, has_switched: bool) -> bool:
        if not has_switched or self._on_switch is None:
            return has_switched
        try:
            with self.lease() as lease:
                self._on_switch(lease)
        except Exception as error:  # noqa: BLE001 - The core reports it.
            call(self._core.report_callback_failure, errors.to_native(error))
        return True

    def __repr__(self) -> str:
        return f"<Follower of {self._directory!r} at step {self.step}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _until(closed: threading.Event) -> contextlib.AbstractContextManager[None]:
    def stop_if_closed() -> None:
        if closed.is_set():
            raise errors.CancelledError("the follower was closed")

    return while_waiting(stop_if_closed)


def _poll(
    owner: "weakref.ref[Follower]", closed: threading.Event, seconds: float, device: str | None
) -> None:
    if device is not None:  # A new thread is on device 0, and the model's hooks run on this one.
        torch.accelerator.set_device_index(device)
    with contextlib.suppress(errors.CancelledError), _until(closed):
        while not closed.wait(seconds) and (follower := owner()) is not None:
            follower._search(Occasion.POLL)
            del follower
