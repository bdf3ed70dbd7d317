"""For objects whose saves and restores are several steps in Python."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torchcairn._native.errors import InvalidArgumentError

Result = TypeVar("Result")


class Turns:
    """Lets threads work one after another, and refuses work that interrupts other work."""

    def __init__(self, guarded: str) -> None:
        self._guarded = guarded
        # A signal handler runs on the thread that it interrupts, which may hold the lock.
        self._lock = threading.RLock()
        self._busy_in: int | None = None  # A process.

    def take(self, work: Callable[[], Result]) -> Result:
        if self._busy_in not in (None, os.getpid()):
            raise InvalidArgumentError(
                f"{self._guarded} was busy when this process was forked. Use it in the parent"
            )
        with self._lock:
            if self._busy_in is not None:
                raise InvalidArgumentError(
                    f"{self._guarded} is in the middle of a save or restore, which this call has "
                    "interrupted. In a signal handler, set a flag for the training loop, or use "
                    "a Manager with save_on_sigterm=True"
                )
            try:
                self._busy_in = os.getpid()
                return work()
            finally:
                self._busy_in = None

    def is_interrupted(self) -> bool:
        """Whether take() would refuse. It waits for another thread's work."""
        if self._busy_in not in (None, os.getpid()):
            return True
        with self._lock:
            return self._busy_in is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, (self._guarded,)
