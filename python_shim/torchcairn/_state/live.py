"""The ways in and out: live state to a native call, and a saved graph to new objects."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from torchcairn._native import classes, errors
from torchcairn._native.calls import call
from torchcairn._native.choices import Exclusions
from torchcairn._state.kind import Kinds
from torchcairn._state.saved import Builder
from torchcairn._state.walk import Walk

Result = TypeVar("Result")


class LibraryFile(NamedTuple):
    """With a pickle it is a torch.save file of these storages, and otherwise a safetensors file."""

    name: str
    pickle: bytes
    tensors: dict[str, torch.Tensor]


@dataclass
class Live:
    """Described state, with the kinds that have described it."""

    description: Walk
    kinds: Kinds


def describe(
    state: object, native: classes.Description, *, restoring: bool, **manner: bool
) -> Live:
    """The description has yet to be sent to `native`. `manner` is as for a Walk."""
    notes: dict[str, Any] = {}
    for is_first in (True, False):
        found = Kinds()
        walk = Walk(native, found.of, restoring=restoring, **manner)
        walk.notes, walk.is_first_pass = notes, is_first
        walk.visit_root(state)
        if not (walk.wants_second_pass and notes):
            break
    return Live(walk, found)


def build(columns: "classes.Columns", tensors: Sequence[Any]) -> Any:
    """The saved state, without a live one to follow."""
    builder = Builder(Kinds(), columns, tensors)
    return builder.build(builder.roots[0])


def with_state(
    work: Callable[[classes.Description], Result],
    state: object,
    *,
    restoring: bool,
    exclude: Exclusions | None = None,
    is_collective: bool = False,
    keeps_refusals: bool = False,
    is_check: bool = False,
    prepare: Callable[[], object] = lambda: None,
    files: Sequence[LibraryFile] = (),
) -> tuple[Result, Live]:
    """Describes `state`, calls `prepare`, and then does `work` with the description.

    Collective work is done even after a failure of the first two, to tell the other ranks. With
    `keeps_refusals`, it has stand-ins for what cannot be stored. With `is_check`, `work` copies no
    tensor, and describing has no effects.
    """
    native = classes.Description()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(native.release)
        try:
            defers = keeps_refusals or bool(exclude)
            live = describe(
                state,
                native,
                restoring=restoring,
                defers_refusals=defers,
                is_check=is_check,
                is_collective=is_collective,
            )
            if keeps_refusals:
                call(native.keep_refusals)
            for name, pickle, tensors in files:
                call(native.add_file, name, pickle, list(tensors), list(tensors.values()))
            if is_check:
                call(native.only_look)
            live.description.send(exclude, cuts=not restoring)
            prepare()
        except Exception as error:
            if is_collective:
                _share(error, work, native)
            raise
        return work(native), live


def _share(
    error: Exception, work: Callable[[classes.Description], object], native: classes.Description
) -> None:
    call(native.fail, errors.to_native(error))
    try:
        work(native)
    except errors.CheckpointError as shared:
        raise shared from error.__cause__ or error
