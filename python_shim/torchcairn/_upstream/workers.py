"""Keeps DataLoader workers alive when a cluster signals all processes of the job.

plugin/training/signals.h has the rule, and a forked child inherits it. But a DataLoader worker sets
a SIGTERM handler of its own, and a spawned child inherits nothing. Neither PyTorch nor
multiprocessing has a hook for that, so the functions that start them are wrapped for as long as a
manager that catches signals is open.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

from torchcairn._native import classes
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._upstream.patching import replaced

_MARK = "_torchcairn_watch"


@dataclass(eq=False)
class _Watch:
    """Signals that a process catches, and that its children outlive."""

    signals: list[int]
    process: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _join_in_child, (self.signals, self.process)


_watches: list[_Watch] = []
_patches = contextlib.ExitStack()


def protect_from(signals: list[int], process: int) -> Callable[[], None]:
    """Children that start from now on outlive the signals of `process`. The result ends that."""
    watch = _Watch(signals, process)
    _watches.append(watch)
    if len(_watches) == 1:
        _wrap_starts()

    def end() -> None:
        _watches.remove(watch)
        if not _watches:
            _patches.close()

    return end


def _all_watched() -> _Watch:
    watches = list(_watches)
    signals = sorted({it for watch in watches for it in watch.signals})
    return _Watch(signals, watches[-1].process if watches else os.getpid())


def _join_in_child(signals: list[int], process: int) -> _Watch:
    protect_from(signals, process)
    classes.Process.outlive_signals(signals, process)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    return _all_watched()


@contextlib.contextmanager
def _signals_held_back() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _all_watched().signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _wrap_starts() -> None:
    set_handlers: Callable[[], None] = vars(signal_handling)["_set_worker_signal_handlers"]
    start = BaseProcess.start

    @_signals_held_back()
    def set_handlers_and_ours() -> None:
        set_handlers()
        watch = _all_watched()
        classes.Process.outlive_signals(watch.signals, watch.process)

    def start_with_mark(process: BaseProcess) -> None:
        vars(process)[_MARK] = _all_watched()  # A spawned child unpickles it before it runs.
        start(process)

    # A spawned child needs seconds to import PyTorch, so it starts with the signals blocked. In the
    # fork server and the resource tracker, which workers depend on, they stay so.
    spawn = _signals_held_back()(multiprocessing.util.spawnv_passfds)
    for owner, name, wrapper in (
        (signal_handling, "_set_worker_signal_handlers", set_handlers_and_ours),
        (BaseProcess, "start", start_with_mark),
        (multiprocessing.util, "spawnv_passfds", spawn),
    ):
        _patches.enter_context(replaced(owner, name, wrapper))


def refuse_running_workers(signals: list[int]) -> None:
    """Workers that started while no manager caught `signals` can no longer get a handler."""

    def is_exposed(child: BaseProcess) -> bool:
        watch = vars(child).get(_MARK)
        return child.is_alive() and not (watch and {*signals} <= {*watch.signals})

    if not any(map(is_exposed, multiprocessing.active_children())):
        return
    gc.collect()  # A dropped iterator ends its workers.
    iterators = (it for it in gc.get_objects() if issubclass(type(it), _BaseDataLoaderIter))
    if pids := [w.pid for it in iterators for w in getattr(it, "_workers", ()) if is_exposed(w)]:
        raise InvalidArgumentError(
            f"DataLoader workers {', '.join(map(str, pids))} were started before the manager, so "
            "its signal would end them before training could save. Open the manager before "
            "iterating over the loader"
        )
