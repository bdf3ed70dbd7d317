"""A normal exit waits for background saves, and fails if one did that nobody has heard of."""

import atexit
import contextlib
import os
import threading
import weakref
from typing import NoReturn, Protocol

from torchcairn._native import classes
from torchcairn._native.calls import run
from torchcairn._native.errors import CheckpointError


class _Closable(Protocol):
    def close(self) -> None: ...


_managers: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def close_at_exit(manager: _Closable) -> None:
    _managers.add(manager)


def _finish_saves() -> None:
    if not run(classes.Process.finish_saves):
        return
    # A process that multiprocessing has forked ends by this, and so skips the library's handler.
    exit_now = os._exit

    def exit_with_failure(status: int) -> NoReturn:
        exit_now(status or 1)

    os._exit = exit_with_failure


@atexit.register
def _finish() -> None:
    _finish_saves()
    for manager in list(_managers):
        with contextlib.suppress(CheckpointError):  # A failed save has just been logged.
            manager.close()


classes.Process.fail_exit_after_lost_saves()

# This runs before all atexit functions, among which pyarrow's shuts down the S3 client.
with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
    threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
