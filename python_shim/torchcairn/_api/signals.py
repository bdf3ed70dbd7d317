"""Python's side of a manager's signals. plugin/training/signals.h catches them."""

import importlib
import operator
import os
import signal
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torchcairn._native.errors import InvalidArgumentError


def _workers() -> Any:
    """Only a manager that catches signals needs the loader's private names."""
    return importlib.import_module("torchcairn._upstream.workers")


def refuse_running_workers(signals: list[int], *, with_sigterm: bool) -> None:
    if asked := signals + [signal.SIGTERM] * with_sigterm:
        _workers().refuse_running_workers(asked)


def left_to_python(signals: list[int]) -> list[int]:
    """Those whose handler would only raise KeyboardInterrupt."""
    return [it for it in signals if signal.getsignal(it) is signal.default_int_handler]


def protect_workers(manager: object, signals: list[int]) -> Callable[[], object]:
    """Until the result is called, or the manager is dropped."""
    if not signals:
        return lambda: None
    return weakref.finalize(manager, _workers().protect_from(signals, os.getpid()))


def signal_numbers(signals: int | Iterable[int]) -> list[int]:
    try:
        several = signals if isinstance(signals, Iterable) else [signals]
        if isinstance(signals, bool):
            raise TypeError
        return [int(operator.index(it)) for it in several]
    except TypeError:
        raise InvalidArgumentError(
            f"save_on_signals takes one or more signals, such as signal.SIGUSR1, not {signals!r}"
        ) from None
