"""A line that shows how far a long call has come."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from torchcairn._native import classes
from torchcairn._native.calls import while_waiting, with_options

_QUIET_SECONDS = 1


def _is_watched() -> bool:
    if setting := os.environ.get("TORCHCAIRN_PROGRESS"):
        return setting != "0"
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_terminal = getattr(sys.stderr, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return (is_notebook or is_terminal) and os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def io_with_progress(
    label: str, memory_budget: int | None = None, threads: int | None = None
) -> Iterator[classes.IoArguments]:
    """Draws on standard error while a task uses the result, and clears the line at the end."""
    io = with_options(classes.IoArguments(), memory_budget=memory_budget, threads=threads)
    start, width = time.monotonic(), 0

    def draw() -> None:
        nonlocal width
        if time.monotonic() - start >= _QUIET_SECONDS and _is_watched():
            line = f"{label} {io.progress()}".ljust(width)
            width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        with while_waiting(draw):
            yield io
    finally:
        if width:
            print(f"\r{' ' * width}\r", end="", file=sys.stderr, flush=True)
