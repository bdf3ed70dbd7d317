"""Keeps a save or a restore from changing what a loader draws as it opens a pass over its data."""

import contextlib
import copy
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from torchcairn._upstream.loaders import generators, set_generators, shufflers_in
from torchcairn._upstream.patching import replaced


class _Spare(torch.Generator):
    """Stands in for a loader's generator while the loader draws the seed of its workers."""


def _sparing_generator(loader: Any) -> contextlib.AbstractContextManager[None]:
    if isinstance(loader.generator, _Spare) or torch.get_default_device().type != "cpu":
        return contextlib.nullcontext()
    spare = _Spare()
    spare.set_state((loader.generator or torch.default_generator).get_state())
    return replaced(loader, "generator", spare)


def without_new_seed(batches: Iterator[Any]) -> Iterator[Any]:
    """For a sampler's __iter__(), right after which a DataLoader draws a seed."""
    frame: Any = sys._getframe(2)
    loader = frame.f_locals.get("loader") if frame.f_code.co_name == "__init__" else None
    if not isinstance(loader, torch.utils.data.DataLoader):
        return batches

    def sparing() -> Iterator[Any]:
        with _sparing_generator(loader):
            yield None
        yield from batches

    next(started := sparing())
    return started


def fetching_loaders() -> tuple[bool, Any]:
    """For a sampler that is asked for a batch: whether that is for a loader's workers, and the
    loader of Accelerate's that asks, if any.
    """
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    prepared = (it for it in callers if type(it).__module__ == "accelerate.data_loader")
    return (
        any("MultiProcessingDataLoader" in type(it).__name__ for it in callers),
        next((it for it in prepared if hasattr(it, "iteration")), None),
    )


def is_torchdatas(loader: Any) -> bool:
    return "next_iter_state" in vars(loader)


def generators_in(loader: Any) -> dict[str, torch.Generator]:
    """The loader's and its samplers', by their paths."""
    found = {f"{path}.generator": getattr(it, "generator", 0) for path, it in shufflers_in(loader)}
    return {
        path[1:].replace(".", " "): it
        for path, it in found.items()
        if isinstance(it, torch.Generator)
    }


@contextlib.contextmanager
def _rewinding(own: dict[str, torch.Generator], *, also_global: bool = True) -> Iterator[None]:
    mark, states = generators(), [(it, it.get_state()) for it in own.values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        if also_global:
            set_generators(mark)


def _twin_of(thing: Any) -> Any:
    """A loader or a sampler whose pass does not move the original. Generators stay shared."""
    if type(thing).__name__ == "_InfiniteConstantSampler":
        return ()  # So that workers take nothing from a stream.
    twin = copy.copy(thing)
    own = getattr(twin, "__dict__", {})
    own.update({it: _twin_of(own[it]) for it in ("sampler", "batch_sampler") if it in own})
    if isinstance(own.get("dataset"), IterableDataset):
        own["dataset"] = copy.copy(own["dataset"])
    own.pop("_get_iterator", None)
    return twin


def state_of(loader: Any) -> Any:
    """The state_dict() of torchdata's loader would open a pass if none is open."""
    if loader._iterator is not None:
        return loader.state_dict()
    twin = _twin_of(loader)
    if loader.next_iter_state is not None:
        twin._iterator = types.SimpleNamespace(state_dict=lambda: loader.next_iter_state)
    with _rewinding(generators_in(loader)):
        return twin.state_dict()


def has_started(loader: Any) -> bool:
    """Whether torchdata's loader has made the draws with which a pass opens."""
    if loader.next_iter_state is None:
        return loader._iterator is not None
    return bool(getattr(loader._get_iterator, "had_started", True))


@dataclass
class Reopening:
    """Stands in, once, for the method by which torchdata's loader opens the restored pass."""

    loader: Any
    has_new_epoch: Callable[[], bool]  # Once the sampler has its state.
    had_started: bool = True
    has_saved_generators: bool = False  # Otherwise they stay as the loader's state leaves them.

    def install(self) -> None:
        self.loader._get_iterator = self

    def __call__(self) -> Any:
        loader = self.loader
        del loader._get_iterator
        if loader.next_iter_state is None:
            return loader._get_iterator()
        own = generators_in(loader) if self.has_saved_generators else {}
        may_set_global = hasattr(loader.dataset, "load_state_dict")
        with _rewinding(own, also_global=not may_set_global), _sparing_generator(loader):
            iterator = loader._get_iterator()
        # After a finished pass, the loader opens a new one by itself.
        if not self.had_started or (self.has_new_epoch() and not iterator._finished):
            _twin_of(loader)._get_iterator()  # Draws what a new pass does.
        return iterator
