"""The counts of torchmetrics' metrics, which each rank keeps by itself until they are computed."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from torchcairn._native.constants import Form, TypeName
from torchcairn._native.errors import MismatchError
from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import register
from torchcairn._state.kinds.modules.wrappers import Names
from torchcairn._state.kinds.per_rank import PerRank, PerRankState
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Walk
from torchcairn._upstream.modules import children_of
from torchcairn._upstream.torchmetrics import (
    UPDATE_COUNT,
    counts_before_sync,
    defaults_of,
    forget_result,
    persistence_of,
    reductions_of,
)

NoteUnmatched = Callable[[Iterable[str], Iterable[str]], None]  # Takes missing and unused keys.


class _Counts(PerRank[Any]):
    """One state of a metric. On another number of ranks it is handed all the saved ones."""

    def __init__(self, metric: Any, name: str, value: Any) -> None:
        super().__init__(counts_before_sync(metric).get(name, value))
        self._metric, self._name = metric, name
        self._reduce = reductions_of(metric).get(name)
        self._default = defaults_of(metric).get(name)

    @property
    def _type_name(self) -> str:
        how = getattr(self._reduce, "__name__", "")
        is_known = _is_the_librarys(self._reduce) and how.startswith("dim_zero_")
        if isinstance(self._default, list):
            return TypeName.MERGED + "cat"
        return TypeName.MERGED + (how.removeprefix("dim_zero_") if is_known else "otherwise")

    def share_of(self, parts: list[Any]) -> Any:
        """This rank's share, such that all ranks together have the counts that were saved."""
        if self._name == UPDATE_COUNT:
            return max(parts)
        group = self._metric.process_group
        is_distributed = dist.is_available() and dist.is_initialized()
        rank, size = (
            (dist.get_rank(group), dist.get_world_size(group)) if is_distributed else (0, 1)
        )
        if isinstance(self._default, list):
            items = [it for part in parts for it in (part if isinstance(part, list) else [part])]
            # To be joined with the parts of other ranks, an empty part needs their dtype.
            is_joined = getattr(self._reduce, "__name__", "") == "dim_zero_cat"
            empty = [it.new_empty(0, *it.shape[1:]) for it in items[:1] if is_joined]
            return items if rank == 0 else empty
        device = _device_of(self._metric)
        parts, default = [it.to(device) for it in parts], self._default.to(device)
        shares = self._shares(parts, default, size)
        if shares is None:
            raise MismatchError(
                f"the metric's {self._name!r} was counted on {len(parts)} ranks, and its reduction "
                f"does not say how {size} can carry that on. Exclude the metric to count afresh"
            )
        return shares[rank].clone()

    def _shares(self, parts: list[Any], default: Any, size: int) -> list[Any] | None:
        if self._reduce is None or self._reduce(torch.stack(parts)).shape != parts[0].shape:
            used = [it for it in parts if not it.equal(default)]
            return used + [default] * (size - len(used)) if len(used) <= size else None
        total = self._reduce(torch.stack(parts)).to(parts[0].dtype)
        for rest in (default.to(total.dtype).expand_as(total), torch.zeros_like(total), total):
            shares = [total] + [rest] * (size - 1)
            again = self._reduce(torch.stack(shares)).to(total.dtype)
            # A mean of equal numbers may round.
            if again.allclose(total, rtol=1e-6 * (rest is total), atol=0, equal_nan=True):
                return shares
        return None


def _device_of(metric: Any) -> torch.device:
    device: torch.device = metric.device
    return torch.device("cpu") if device.type == "meta" else device


def place_listed_counts(metric: Any) -> None:
    """Moves the restored items of a metric's lists to where its next ones will be.

    Each list becomes the metric's own. A collection shares them among its members, but a new one
    adds its first batch through each member.
    """
    device = "cpu" if metric.compute_on_cpu else _device_of(metric)
    for name in defaults_of(metric):
        if isinstance(items := getattr(metric, name), list):
            placed = [it.to(device) if isinstance(it, torch.Tensor) else it for it in items]
            setattr(metric, name, placed)


@register
class _CountsOfRanks(PerRankState):
    types = (_Counts,)

    def build_like(self, saved: Saved) -> Any:
        if saved.vertex.form != Form.PER_RANK:
            return saved.build_like(saved.template.value)
        parts = [it for _, it in saved.items()]
        return saved.template.share_of(parts) if parts else saved.template.value


def mark_counts(walk: Walk, module: Module, state: dict[str, Any]) -> None:
    """Makes the persistent states in a module's own state dict per-rank."""
    found = [] if walk.is_per_rank else _metrics_in(module)
    names = Names(module) if found else None
    for path, metric in found:
        for name in defaults_of(metric):
            if names is not None and (key := names.to_key(join(path, name))) in state:
                state[key] = _Counts(metric, name, state[key])


def add_metrics(
    walk: Walk, vertex: Ref, module: Module, key: str, note: NoteUnmatched
) -> list[Any]:
    """Returns those added: the persistent ones, or all if the module is the library's own."""
    is_asked_for = "torchmetrics" in sys.modules and any(
        map(_is_the_librarys, type(module).__mro__)
    )
    metrics = {path: it for path, it in _metrics_in(module) if is_asked_for or _is_persistent(it)}
    if not metrics:
        return []
    own, declared, others = {}, set(), set()
    for path, metric in metrics.items():
        for name, it in _hidden_in(metric).items():
            place = join(path, name)
            is_declared = name in defaults_of(metric) or name == UPDATE_COUNT
            own[place] = _Counts(metric, name, it) if is_declared and not walk.is_per_rank else it
            if is_declared:
                declared.add(place)
            elif _is_a_tool(walk, metric, it):
                others.add(place)
    attributes = annexes.attributes_among(own, others)
    is_used = any(getattr(it, UPDATE_COUNT) for it in metrics.values())

    def load(saved: annexes.Attributes) -> None:
        unused = []
        for place in {*saved, *filter(saved.lacks, attributes if is_used else ())}:
            path, _, name = place.rpartition(".")
            if path not in metrics:
                unused.append(place)
            elif place in saved:
                value = saved[place]  # The live value, if the key was not selected.
                setattr(metrics[path], name, value.value if isinstance(value, _Counts) else value)
            elif place not in declared:
                delattr(metrics[path], name)
        for metric in metrics.values():
            forget_result(metric)
        note((join(key, it) for it in declared - saved.keys()), (join(key, it) for it in unused))

    annexes.add_attributes(walk, vertex, attributes, key, load=load, drops_newer=is_used)
    return list(metrics.values())


def _is_the_librarys(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("torchmetrics.")


def _is_a_tool(walk: Walk, metric: Any, attribute: Any) -> bool:
    """The library's own metrics keep no counts in their tokenizers, backends and the like."""
    if any(isinstance(it, Module | torch.device) for it in annexes.contents_of(attribute)):
        return True
    return _is_the_librarys(type(metric)) and not walk.can_store(attribute, "")


def _metrics_in(module: Any, path: str = "") -> list[tuple[str, Any]]:
    """named_modules() would hash the metrics, and skip a metric whose tensors are another's."""
    if (library := sys.modules.get("torchmetrics")) is None:
        return []
    found = [(path, module)] if isinstance(module, library.Metric) else []
    for name, child in children_of(module).items() if isinstance(module, Module) else ():
        found += _metrics_in(child, join(path, name))
    return found


def _is_persistent(metric: Any) -> bool:
    """A wrapper counts as what is inside it."""
    return any(any(persistence_of(it).values()) for _, it in _metrics_in(metric))


def _hidden_in(metric: Any) -> dict[str, Any]:
    """Wrappers, for one, count in attributes that they do not declare as state."""
    usual = _usual_attributes(sys.modules["torchmetrics"].Metric)
    return {
        name: it
        for name, it in vars(metric).items()
        if not persistence_of(metric).get(name, name in usual and name != UPDATE_COUNT)
    }


@functools.cache
def _usual_attributes(base: type) -> frozenset[str]:
    methods = {"update": lambda _: None, "compute": lambda _: None}
    return frozenset(vars(type("Bare", (base,), methods)()))
