"""Keeps DataLoader workers alive when a cluster signals all processes of the job.

plugin/training/signals.h has the rule, and a forked child inherits it. But a DataLoader worker sets
a SIGTERM handler of its own, and a spawned child inherits nothing. Neither PyTorch nor
multiprocessing has a hook for that, so this wraps the functions that start them.
"""

import contextlib
import functools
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


@dataclass
class _Watch:
    """The signals that a process has had a manager for."""

    signals: list[int]
    process: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _join_in_child, (self.signals, self.process)


_watch = _Watch([], 0)


def protect_from(signals: list[int]) -> None:
    """Workers that this process starts from now on outlive `signals`."""
    new = {*signals} - {*_watch.signals} if _watch.process == os.getpid() else {*signals}
    if not new:
        return
    _watch.signals, _watch.process = sorted({*_watch.signals, *new}), os.getpid()
    _wrap_worker_start()
    _wrap_spawning()


def _join_in_child(signals: list[int], process: int) -> _Watch:
    _watch.signals, _watch.process = signals, process
    _wrap_worker_start()
    _outlive_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    return _watch


def _outlive_signals() -> None:
    classes.Process.outlive_signals(_watch.signals, _watch.process)


@contextlib.contextmanager
def _signals_held_back() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _watch.signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def _wrap_worker_start() -> None:
    set_handlers: Callable[[], None] = vars(signal_handling)["_set_worker_signal_handlers"]

    def set_handlers_and_ours() -> None:
        with _signals_held_back():
            set_handlers()
            _outlive_signals()

    vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers_and_ours


# A spawned child needs seconds to import PyTorch, so it starts with the signals blocked. In the
# fork server and the resource tracker, which workers depend on, they stay so.
@functools.cache
def _wrap_spawning() -> None:
    start = BaseProcess.start

    def start_with_watch(process: BaseProcess) -> None:
        vars(process)["_torchcairn_watch"] = _watch  # A spawned child unpickles it before it runs.
        start(process)

    BaseProcess.start = start_with_watch  # type: ignore[assignment,method-assign]
    multiprocessing.util.spawnv_passfds = _signals_held_back()(multiprocessing.util.spawnv_passfds)


def refuse_running_workers(signals: list[int]) -> None:
    """Those that started before any manager caught `signals` can no longer get a handler."""
    is_watched = _watch.process == os.getpid() and {*signals} <= {*_watch.signals}
    if not signals or is_watched or not multiprocessing.active_children():
        return
    gc.collect()  # A dropped iterator ends its workers.
    iterators = (it for it in gc.get_objects() if issubclass(type(it), _BaseDataLoaderIter))
    if pids := [w.pid for it in iterators for w in getattr(it, "_workers", ()) if w.is_alive()]:
        raise InvalidArgumentError(
            f"DataLoader workers {', '.join(map(str, pids))} were started before the manager, so "
            "its signal would end them before training could save. Open the manager before "
            "iterating over the loader"
        )
