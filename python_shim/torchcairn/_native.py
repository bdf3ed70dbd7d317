"""Calls the private ops. ops/shim/verb.h is the other half."""

import ctypes
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchcairn import _errors, _library, _wire

_library.load()
_OPS = torch.ops.torchcairn
_OPS._queue_logs()

logger = logging.getLogger("torchcairn")

StrPath = str | os.PathLike[str]


class Reply(NamedTuple):
    value: Any
    tensors: list[torch.Tensor]
    handle: Any  # The subject for further calls about the same thing.


def call(
    op: str,
    arguments: Mapping[str, object] | None = None,
    *,
    tensors: Sequence[torch.Tensor] = (),
    subject: Any = None,
    keep_tensors: bool = False,
) -> Reply:
    """Runs an op to its end. With `keep_tensors`, the handle keeps them until it is dropped."""
    request = _wire.encode({**(arguments or {}), **_current_device()})
    with torch._C.DisableTorchFunction():
        task = getattr(_OPS, op).default(request, tensors, subject)
    try:
        while not task.wait(0.1):
            _forward_logs()
    except BaseException:
        # The op may be using the caller's tensors, so it has to stop before the caller goes on.
        task.cancel()
        while not task.wait(0.1):
            pass
        raise
    finally:
        _forward_logs()
        if not keep_tensors:
            task.release_tensors()
    try:
        value, *results = task.take_result()
    except RuntimeError as error:
        raise _errors.from_native(error) from None
    return Reply(_decode(value), results, task)


def path_argument(path: StrPath) -> bytes:
    try:
        return os.fsencode(path)
    except TypeError:
        raise _errors.InvalidArgumentError(
            f"expected a path, not a {type(path).__name__}. The path is the first argument"
        ) from None


def _current_device() -> dict[str, str]:
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and getattr(torch, accelerator.type)
    # Asking would initialise it, after which the process could not fork.
    if accelerator is None or not getattr(module, "is_initialized", bool)():
        return {}
    return {"current_device": f"{accelerator.type}:{torch.accelerator.current_device_index()}"}


def _decode(message: torch.Tensor) -> Any:
    return _wire.decode(ctypes.string_at(message.data_ptr(), message.numel()))


def _forward_logs() -> None:
    lines = _OPS._take_logs.default()
    for is_warning, line in () if lines is None else _decode(lines):
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s", line)
