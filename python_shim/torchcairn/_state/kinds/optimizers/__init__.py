"""Optimizers."""

import functools
from typing import Any

from torch.optim import Optimizer

from torchcairn._native.constants import Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.optimizers.flat import Unflattening
from torchcairn._state.kinds.optimizers.holders import is_optimizer
from torchcairn._state.kinds.optimizers.own_loading import add_self_loading
from torchcairn._state.kinds.optimizers.standard import (
    add_standard,
    by_position,
    install_saved,
    is_standard,
)
from torchcairn._state.kinds.optimizers.vertices import Listed, parameters_of
from torchcairn._state.kinds.optimizers.zero import awaits_wrapper, check_not_wrapped, wrapper_of
from torchcairn._state.kinds.shards.flat_parameters import is_flat, members_of
from torchcairn._state.kinds.stateful import Stateful
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.optimizers import copy_options, is_consolidated


@register
class TrainersWrappers(Kind):
    """These wrappers add no state to the optimizer inside."""

    types = (
        "accelerate.optimizer.AcceleratedOptimizer",
        "lightning.pytorch.core.optimizer.LightningOptimizer",
        "pytorch_lightning.core.optimizer.LightningOptimizer",
    )

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        return walk.visit(thing.optimizer, key, None)


@register
class SelfLoadingOptimizers(Stateful):
    types = (Optimizer,)
    precedence = Stateful.precedence - 1

    def takes(self, thing: Any) -> bool:
        return is_optimizer(thing) and not is_standard(thing)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        return add_self_loading(walk, thing, key)


@register
class StandardOptimizers(Kind):
    types = (Optimizer,)

    def takes(self, thing: Optimizer) -> bool:
        return is_standard(thing)

    def describe(self, walk: Walk, thing: Optimizer, key: str, assign: Assign) -> Ref:
        if (zero := wrapper_of(walk, thing)) is not None:
            return walk.visit(zero, key, None)
        if awaits_wrapper(walk, thing):
            return walk.add_unchecked()
        check_not_wrapped(walk, thing, key)
        parameters = parameters_of(thing.param_groups)
        slots = by_position(thing, parameters, key)
        install = functools.partial(install_saved, thing, parameters)
        if walk.is_per_rank or not any(map(is_flat, parameters)):
            return add_standard(walk, thing, thing, (thing.param_groups, slots), key, install)
        shown = Unflattening(
            walk,
            (thing.param_groups, slots),
            lambda it: members_of(walk, it) if is_flat(it) else None,
        )

        def install_flat(saved: dict[str, Any]) -> None:
            advice = "Pass FSDP use_orig_params=True"
            install(saved | {"state": shown.flattened(saved["state"], advice)})

        return add_standard(walk, thing, thing, (shown.groups, shown.slots), key, install_flat)


@register
class ZeroRedundancyOptimizers(Kind):
    """Each rank has the slots of some parameters, in an optimizer of its own."""

    types = ("torch.distributed.optim.ZeroRedundancyOptimizer",)

    def takes(self, thing: Any) -> bool:
        return is_standard(getattr(thing, "optim", thing))

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        local, parameters = thing.optim, parameters_of(thing.param_groups)
        own = set(map(id, parameters_of(local.param_groups)))
        groups = [
            group | {"params": [_unless_own(it, own) for it in group["params"]]}
            for group in thing.param_groups
        ]

        def install(saved: dict[str, Any]) -> None:
            copy_options(thing, thing, local)
            install_saved(local, parameters, saved)
            copy_options(thing, local, thing)

        slots = by_position(local, parameters, key)
        is_alone = not (walk.is_collective or walk.is_per_rank) and thing.world_size > 1
        if is_alone and not (walk.restoring or walk.is_check):
            groups, slots = thing.param_groups, _slots_of_all_ranks(thing, key)
        return add_standard(walk, thing, local, (groups, slots), key, install)


def _slots_of_all_ranks(optimizer: Any, key: str) -> Any:
    if not is_consolidated(optimizer):
        raise UnsupportedError(
            f"cannot checkpoint {key or 'the state'!r} on one rank: the other ranks have the rest "
            f"of its slots. Call consolidate_state_dict(to={optimizer.rank}) on all ranks before "
            "each save, or save on all ranks without local=True"
        )
    return optimizer.state_dict()["state"]


def _unless_own(parameter: Any, own: set[int]) -> Any:
    return parameter if id(parameter) in own else Listed(parameter, Trait.INDEPENDENT)
