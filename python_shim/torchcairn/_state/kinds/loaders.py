"""Loaders and samplers whose position counts only one replica's share of the data."""

from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from torchcairn._native.errors import UnsupportedError
from torchcairn._state import annexes
from torchcairn._state.batch_sampler import BatchSampler
from torchcairn._state.description import Ref
from torchcairn._state.kind import register
from torchcairn._state.kinds.stateful import AnyStateful, is_stateful
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream import passes
from torchcairn._upstream.loaders import shufflers_in

_ADVICE = "Its position would skip or repeat samples. Exclude it to start the epoch again"
_ON_ANY_RANKS = ", and use torchcairn.BatchSampler for a position that holds on any number of ranks"
_PASS = "_pass"


@register
class Positions(AnyStateful):
    types = ("torch.utils.data.DataLoader", "torch.utils.data.DistributedSampler")

    def __init__(self) -> None:
        self._reopenings: dict[int, passes.Reopening] = {}  # By the id of torchdata's loader.

    def takes(self, thing: Any) -> bool:
        return is_stateful(type(thing))

    def get_state(self, thing: Any) -> Any:
        return passes.state_of(thing) if passes.is_torchdatas(thing) else thing.state_dict()

    def set_state(self, thing: Any, state: Any) -> None:
        thing.load_state_dict(state)
        if id(thing) in self._reopenings:
            self._reopenings[id(thing)].install()

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if walk.is_check:  # Asking a loader for its state may start workers.
            return walk.add_unchecked()
        vertex = super().describe(walk, thing, key, assign)
        if own := [it for it in _samplers_of(thing) if isinstance(it, BatchSampler)]:
            annexes.add_conditions(walk, vertex, own[0]._order, _ADVICE)
        elif (replicas := _replicas_of(thing)) is not None:
            annexes.add_conditions(walk, vertex, {"replicas": replicas}, _ADVICE + _ON_ANY_RANKS)
        if passes.is_torchdatas(thing):
            reopening = self._reopenings[id(thing)] = passes.Reopening(
                thing, lambda: any(it._has_left_restored_epoch() for it in own)
            )

            def load(saved: dict[str, Any]) -> None:
                reopening.had_started = saved.get("has_started", True)
                reopening.has_saved_generators = True

            state = {"has_started": passes.has_started(thing), **passes.generators_in(thing)}
            annexes.add_optional(walk, vertex, _PASS, state, key, load=load)
        return vertex


def _samplers_of(loader: Any) -> list[Any]:
    return [it for _, it in shufflers_in(loader)]


def _replicas_of(loader: Any) -> int | None:
    """Among how many ranks the data is shared out. None if the position holds for any number."""
    samplers = _samplers_of(loader)
    counts = (getattr(it, name, 0) for it in samplers for name in ("num_replicas", "num_processes"))
    if count := next(filter(None, counts), None):
        return int(count)
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, IterableDataset):
        return 1
    if hasattr(dataset, "state_dict"):  # Its own state says which share it has.
        return None
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@register
class BatchSamplers(AnyStateful):
    types = (BatchSampler,)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if not walk.restoring and (reason := thing._read_ahead()):
            raise UnsupportedError(f"cannot checkpoint {key or 'the state'!r}: {reason}")
        vertex = super().describe(walk, thing, key, assign)
        annexes.add_conditions(walk, vertex, thing._order, _ADVICE)
        return vertex
