"""Calls into C++: typed errors, log lines and Ctrl-C."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from torchcairn._native import classes, errors, wire
from torchcairn._native.keywords import checked
from torchcairn._upstream.bindings import without_torch_functions

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
StrPath = str | os.PathLike[str]

logger = logging.getLogger("torchcairn")
classes.Process.speak_python()
classes.Process.queue_logs()
_take_logs = classes.Process.take_logs


class _Chores(threading.local):
    """What this thread does while it waits for a task, and how often."""

    each: tuple[Callable[[], None], ...] = ()
    seconds = 0.1


_chores = _Chores()


@contextlib.contextmanager
def while_waiting(chore: Callable[[], None], seconds: float = 0.1) -> Iterator[None]:
    """Has run() call `chore` at least that often. What it raises ends the task."""
    before = _chores.each, _chores.seconds
    _chores.each, _chores.seconds = (*before[0], chore), min(before[1], seconds)
    try:
        yield
    finally:
        _chores.each, _chores.seconds = before


def call(
    function: Callable[Arguments, Result],
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Result:
    """Calls a method that returns at once.

    Pass what the user gave by keyword: its type is then checked, and an error names it.
    """
    positional: Any = [wire.utf8(it) if isinstance(it, str) else it for it in arguments]
    named: Any = {name: checked(name, it) for name, it in keywords.items()}
    try:
        with without_torch_functions():
            return function(*positional, **named)
    except RuntimeError as error:
        raise errors.from_native(error) from None
    finally:
        _forward_logs()


def with_options(arguments: Result, /, **options: object) -> Result:
    """Sets options through the table of the class. None leaves one at its default."""
    for name, given in options.items():
        if given is not None:
            call(getattr(arguments, f"option_{name}"), **{name: given})
    return arguments


def run(
    function: "Callable[Arguments, classes.Task[Result]]",
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Result:
    """Calls a method that can block, and waits for its task."""
    task = call(function, *arguments, **keywords)
    wait = task.wait
    try:
        task.start(current_device())
        while not wait(_chores.seconds):
            _forward_logs()
            for chore in reversed(_chores.each):
                chore()
    except BaseException:
        # It may be using the caller's tensors, so it has to stop before the caller goes on.
        task.cancel()
        while not wait(0.1):
            pass
        _forward_logs()
        raise
    return call(task.take_result)


def path_argument(path: StrPath) -> bytes:
    try:
        return os.fsencode(path)
    except TypeError:
        raise errors.InvalidArgumentError(
            f"expected a path, not a {type(path).__name__}. The path is the first argument"
        ) from None


def current_device() -> str | None:
    """None unless an accelerator has been initialised, and can be used."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and getattr(torch, accelerator.type)
    # Asking would initialise it, after which the process could not fork.
    if accelerator is None or not getattr(module, "is_initialized", bool)():
        return None
    try:
        return f"{accelerator.type}:{torch.accelerator.current_device_index()}"
    except RuntimeError:  # It has failed, or is a parent process's. Work on the host goes on.
        return None


def _forward_logs() -> None:
    lines = _take_logs()
    for is_warning, line in () if lines is None else wire.decode(lines):
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s", line)
