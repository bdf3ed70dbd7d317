"""What torchmetrics leaves out of a metric's state dict."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchcairn._native.calls import logger
from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kinds.per_rank import PerRank
from torchcairn._state.walk import Walk
from torchcairn._state.writes import writes_of

NoteUnmatched = Callable[[Iterable[str], Iterable[str]], None]  # Takes missing and unused keys.


def add_metrics(walk: Walk, node: Ref, module: Module, key: str, note: NoteUnmatched) -> None:
    """A metric that is not persistent is saved only if it is in the state for its own sake."""
    library = sys.modules.get("torchmetrics")
    if library is None:
        return
    is_asked_for = any(it.__module__.startswith("torchmetrics.") for it in type(module).__mro__)
    places = {
        join(path, name): (metric, name)
        for path, metric in _metrics_in(module, "", library.Metric)
        if is_asked_for or _is_persistent(metric, library.Metric)
        for name in _hidden_names(metric, library.Metric)
    }

    def load(saved: dict[str, Any]) -> None:
        if any(_is_left_alone(saved[it], hidden[it]) for it in saved.keys() & places.keys()):
            logger.warning(
                "the metrics of %r were saved on another number of ranks, so they keep their live "
                "counts",
                key or "the state",
            )
        for place in saved.keys() & places.keys():
            metric, name = places[place]
            setattr(metric, name, saved[place].value)
            metric._computed = None
        missing, unused = places.keys() - saved.keys(), saved.keys() - places.keys()
        note((join(key, it) for it in missing), (join(key, it) for it in unused))

    if places:
        # Ranks count apart until the metric is computed.
        hidden = {name: PerRank(getattr(*place), "keep") for name, place in places.items()}
        annexes.add_attributes(walk, node, module, hidden, key, load=load)


def _is_left_alone(result: PerRank[Any], live: PerRank[Any]) -> bool:
    return (
        result is not live and result.value is live.value and isinstance(live.value, Tensor | list)
    )


def _metrics_in(module: Any, path: str, base: type) -> list[tuple[str, Any]]:
    """named_modules() would hash them, and skip a metric whose tensors are another's."""
    found = [(path, module)] if isinstance(module, base) else []
    for name, child in getattr(module, "_modules", {}).items():
        found += _metrics_in(child, join(path, name), base)
    return found


def _is_persistent(metric: Any, base: type) -> bool:
    """A wrapper counts as what is inside it."""
    return any(any(it._persistent.values()) for _, it in _metrics_in(metric, "", base))


def _hidden_names(metric: Any, base: type) -> list[str]:
    cls: type = type(metric)
    # Wrappers, for one, count in attributes that they do not declare as state.
    undeclared = writes_of(cls).attributes - writes_of(base).attributes
    return [
        name
        for name in vars(metric)
        if not metric._persistent.get(name, name not in undeclared and name != "_update_count")
    ]
