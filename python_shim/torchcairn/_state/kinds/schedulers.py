"""Learning rate schedulers."""

from typing import Any

from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.kind import register
from torchcairn._state.kinds.stateful import AnyStateful
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.optimizers import scheduler_name


@register
class Schedulers(AnyStateful):
    """PyTorch's take any dict for their attributes, even that of another class."""

    types = ("torch.optim.lr_scheduler.LRScheduler",)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        vertex = super().describe(walk, thing, key, assign)
        if name := scheduler_name(thing):
            advice = "Make a scheduler of the saved class, or exclude it"
            annexes.add_conditions(walk, vertex, {"class": name}, advice)
        return vertex


@register
class PlateauSchedulers(AnyStateful):
    """timm's, whose state dict lacks its count of bad epochs."""

    types = ("timm.scheduler.plateau_lr.PlateauLRScheduler",)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        vertex, inner = super().describe(walk, thing, key, assign), thing.lr_scheduler
        counts = {name: getattr(inner, name) for name in ("num_bad_epochs", "cooldown_counter")}

        def load(saved: dict[str, Any]) -> None:
            thing.restore_lr = saved.pop("restore_lr", thing.restore_lr)
            vars(inner).update(saved)

        hidden = counts | {"restore_lr": thing.restore_lr}
        annexes.add_attributes(walk, vertex, annexes.Attributes(hidden), key, load=load)
        return vertex
