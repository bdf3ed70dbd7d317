"""What PyTorch's optimizers and schedulers keep under private names."""

import re
from collections.abc import Mapping
from typing import Any

import torch

# What PyTorch and the trainers put on any optimizer.
OF_THE_FRAMEWORK = re.compile(
    r"defaults|param_groups|state|_optimizer_.*_hooks|_opt_called|_zero_grad_profile_name"
    r"|_warned_capturable_if_run_uncaptured|_step_supports_amp_scaling|_need_device_dtype_check.*"
    r"|_numel_cache|_accelerate_step_called|_is_accelerate_prepared|grad_scale|found_inf|__.*"
)
_STATE_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def has_state_hooks(optimizer: Any) -> bool:
    return any(getattr(optimizer, name, None) for name in _STATE_HOOKS)


def takes_state_hooks(optimizer: Any) -> bool:
    """Wrappers often skip Optimizer.__init__(), which makes the tables for hooks."""
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)


def takes_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def owner_of_state(state: Mapping[Any, Any]) -> str | None:
    """Tells the state dict of a scheduler or of a gradient scaler by its entries."""
    if "last_epoch" in state and "_last_lr" in state:
        return "scheduler"
    return "gradient scaler" if "_growth_tracker" in state else None


def copy_options(zero: Any, source: Any, target: Any) -> None:
    """Between the groups of a ZeroRedundancyOptimizer and of its inner optimizer."""
    zero._sync_param_groups(source.param_groups, target.param_groups)


def scheduler_name(scheduler: Any) -> str | None:
    """Its class, with those of the schedulers that it chains. None unless all are PyTorch's."""
    inner: list[Any] = [scheduler_name(it) for it in getattr(scheduler, "_schedulers", ())]
    if None in inner or not type(scheduler).__module__.startswith("torch.optim."):
        return None
    return type(scheduler).__name__ + (f"({', '.join(inner)})" if inner else "")


def is_consolidated(zero: Any) -> bool:
    """Whether a ZeroRedundancyOptimizer has the slots of all ranks, as of its latest step."""
    if not zero._all_state_dicts:
        return False
    gathered = [it["state"] for it in zero._all_state_dicts]
    then, now = gathered.pop(zero.rank), zero.optim.state_dict()["state"]
    if not _is_same(then, now):
        return False
    # On the CPU this rank's gathered slots are the live ones, so only the others can lag behind.
    others = [float(it["step"]) for slots in gathered for it in slots.values() if "step" in it]
    own = [float(it["step"]) for it in now.values() if "step" in it]
    return not (own and others) or max(own) == max(others)


def _is_same(then: Any, now: Any) -> bool:
    if isinstance(then, dict):
        return then.keys() == now.keys() and all(_is_same(then[it], now[it]) for it in then)
    if isinstance(then, torch.Tensor) and then is not now:
        return torch.equal(now.cpu().nan_to_num(), then.nan_to_num())
    return not isinstance(then, int) or then == now
