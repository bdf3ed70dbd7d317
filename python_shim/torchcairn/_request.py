"""Builds the arguments that several ops share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchcairn import _errors, _native
from torchcairn._describe import describe
from torchcairn._graph import Description

Select = str | Iterable[str] | None


def select_argument(select: Select) -> list[str] | None:
    if select is None:
        return None
    keys = [select] if isinstance(select, str) else list(select)
    if not keys:
        raise _errors.InvalidArgumentError("select is empty. Name some keys, or leave it out")
    return keys


def call_with_state(
    op: str,
    state: object,
    arguments: Mapping[str, Any],
    *,
    restoring: bool,
    more: Callable[[], Mapping[str, Any]] = dict,
    **options: Any,
) -> tuple[_native.Reply, Description]:
    """Describes `state` to an op. `more` gives further arguments, and may fail as describing may.

    Under a group the op is called even after a failure, to tell the other ranks.
    """
    try:
        description = describe(state, restoring=restoring)
        arguments = {**arguments, **more(), "state": description.argument()}
    except Exception as error:
        if arguments.get("group") is None:
            raise
        try:
            _native.call(op, {**arguments, "failure": _errors.to_native(error)}, **options)
        except _errors.CheckpointError as shared:
            raise shared from error
        raise
    return _native.call(op, arguments, tensors=description.tensors, **options), description
