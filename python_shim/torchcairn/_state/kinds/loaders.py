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

_ADVICE = (
    "Its position would skip or repeat samples. Exclude it to start the epoch again, and use "
    "torchcairn.BatchSampler for a position that holds on any number of ranks"
)


@register
class Positions(AnyStateful):
    types = ("torch.utils.data.DataLoader", "torch.utils.data.DistributedSampler")

    def takes(self, thing: Any) -> bool:
        return is_stateful(type(thing))

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if walk.is_check:  # Asking a loader for its state starts an epoch.
            return walk.add_unchecked()
        vertex = super().describe(walk, thing, key, assign)
        if (replicas := _replicas_of(thing)) is not None:
            annexes.add_condition(walk, vertex, "replicas", replicas, _ADVICE)
        return vertex


def _replicas_of(loader: Any) -> int | None:
    """Among how many its data is shared out, unless its position holds for any number."""
    batches = getattr(loader, "batch_sampler", None)
    samplers = (
        loader,
        batches,
        getattr(loader, "sampler", None),
        getattr(batches, "sampler", None),
    )
    if any(isinstance(it, BatchSampler) for it in samplers):
        return None
    counts = (getattr(it, name, 0) for it in samplers for name in ("num_replicas", "num_processes"))
    if count := next(filter(None, counts), None):
        return int(count)
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, IterableDataset):
        return 1
    if hasattr(dataset, "state_dict"):  # It decides for itself.
        return None
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@register
class BatchSamplers(AnyStateful):
    types = (BatchSampler,)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if thing._is_read_ahead and not walk.restoring:
            raise UnsupportedError(
                f"cannot checkpoint {key or 'the state'!r}: the loader's workers have read ahead "
                "of the training. Use torchdata's StatefulDataLoader, and save that instead"
            )
        return super().describe(walk, thing, key, assign)
