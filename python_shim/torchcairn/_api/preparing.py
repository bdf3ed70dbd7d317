"""Tells a manager what its first snapshot will hold, so that it can get memory ahead of time."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from torchcairn._native import classes
from torchcairn._native.calls import current_device, run
from torchcairn._native.choices import Exclusions
from torchcairn._native.errors import CheckpointError
from torchcairn._state.live import with_state
from torchcairn._upstream.optimizers import takes_step_hooks


class Preparation:
    """Describes the state now, and after each optimizer's first step, which makes the slots."""

    def __init__(
        self, core: classes.Manager, state: object, exclude: Exclusions, *, is_paced: bool
    ) -> None:
        self._core, self._exclude = core, exclude
        self._bulk = _bulk_of(state, set()) if is_paced or current_device() else None
        self._unstepped = {id(it): it for it in _optimizers_in(self._bulk) if not it.state}
        me = weakref.ref(self)

        def after_step(optimizer: Optimizer, *_: object) -> None:
            if torch.compiler.is_compiling() or (alive := me()) is None:
                return
            if alive._unstepped.pop(id(optimizer), None):
                alive._tell()

        # The hooks are never removed, since a save from within another hook could not do that.
        for optimizer in self._unstepped.values():
            optimizer.register_step_post_hook(after_step)
        self._tell()

    def _tell(self) -> None:
        if self._bulk is not None:
            with contextlib.suppress(CheckpointError):  # The save will report it.
                with_state(
                    lambda native: run(self._core.prepare, native),
                    self._bulk,
                    restoring=False,
                    exclude=self._exclude,
                    is_check=True,
                )


def _bulk_of(state: Any, seen: set[int]) -> Any:
    """Leaves out what is small, since asking a loader for its state, say, can have effects."""
    if type(state) in (dict, list, tuple) and id(state) not in seen:
        seen.add(id(state))
        items = state.items() if type(state) is dict else enumerate(state)
        return {name: _bulk_of(it, seen) for name, it in items}
    return state if isinstance(state, torch.Tensor | torch.nn.Module | Optimizer) else None


def _optimizers_in(bulk: Any) -> Iterator[Optimizer]:
    if type(bulk) is dict:
        for item in bulk.values():
            yield from _optimizers_in(item)
    elif isinstance(bulk, Optimizer) and takes_step_hooks(bulk):
        yield bulk
