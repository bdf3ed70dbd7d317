"""A normal exit waits for background saves, and fails if one did that nobody has heard of."""

import atexit
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol, cast

from torchcairn._native import classes
from torchcairn._native.calls import call, run
from torchcairn._native.constants import Closing
from torchcairn._native.errors import CheckpointError
from torchcairn._upstream import interpreter


class _Closable(Protocol):
    def close(self) -> None: ...


_managers: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def close_at_exit(manager: _Closable) -> None:
    _managers.add(manager)


def close_early_at_exit(manager: _Closable) -> None:
    """For one that saves as it closes: in the same order on all ranks."""
    reference = weakref.ref(manager)
    atexit.register(lambda: _close([reference()]))


def manner_of_closing() -> int:
    """After an error, or at an exit whose code nobody knows, other ranks may be stuck."""
    error = sys.exc_info()[1]
    is_exiting = not threading.main_thread().is_alive()
    if is_exiting:
        error = error or getattr(sys, "last_value", None)
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        return Closing.UNWINDING
    return Closing.AT_EXIT if is_exiting else Closing.CLEAN


def finish_saves() -> bool:
    """Says whether one has failed, which has then been logged."""
    if not run(classes.Process.finish_saves):
        return False
    interpreter.fail_immediate_exits()
    return True


def _close(managers: Iterable[_Closable | None]) -> None:
    has_failed = finish_saves()
    for manager in list(filter(None, managers)):
        try:
            manager.close()
        except SystemExit as leaving:  # An exit handler cannot raise it.
            call(classes.Process.forbid_successful_exit, cast(int, leaving.code))
        except CheckpointError as error:
            if not has_failed:
                call(classes.Process.log_lost_save, str(error))


atexit.register(_close, _managers)

# Other exit handlers may shut down what a save needs.
interpreter.call_before_exit_handlers(finish_saves)
