"""Calls into C++: typed errors, log lines and Ctrl-C."""

import logging
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from torchcairn._native import classes, errors, tracing, wire
from torchcairn._native.keywords import checked

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
StrPath = str | os.PathLike[str]

logger = logging.getLogger("torchcairn")
classes.Process.queue_logs()
_take_logs = classes.Process.take_logs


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
        with torch._C.DisableTorchFunction():
            return function(*positional, **named)
    except RuntimeError as error:
        raise errors.from_native(error) from None
    finally:
        _forward_logs()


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
        while not wait(0.1):
            _forward_logs()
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
    """None unless an accelerator has been initialised."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and getattr(torch, accelerator.type)
    # Asking would initialise it, after which the process could not fork.
    if accelerator is None or not getattr(module, "is_initialized", bool)():
        return None
    return f"{accelerator.type}:{torch.accelerator.current_device_index()}"


def _forward_logs() -> None:
    lines = _take_logs()
    for is_warning, line in () if lines is None else wire.decode(lines):
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s", line)


tracing.keep_out_of_graphs(call, run)
