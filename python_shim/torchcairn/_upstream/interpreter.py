"""Two moments of Python's exit that have no public hook."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import NoReturn


def call_before_exit_handlers(function: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
        threading._register_atexit(function)  # type: ignore[attr-defined]


def fail_immediate_exits() -> None:
    """A child that multiprocessing has forked ends by os._exit(), which skips all handlers."""
    exit_now = os._exit

    def exit_with_failure(status: int) -> NoReturn:
        exit_now(status or 1)

    os._exit = exit_with_failure
