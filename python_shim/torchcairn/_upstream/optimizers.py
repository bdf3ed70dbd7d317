"""What PyTorch's optimizers and schedulers keep under private names."""

from typing import Any

import torch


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
