"""The two copies of a model that a follower keeps."""

import contextlib
import copy
import functools
import gc
import operator
import os
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch

from torchcairn._formats import library_names
from torchcairn._formats.opening import new_source
from torchcairn._native import classes, wire
from torchcairn._native.calls import call, path_argument, run
from torchcairn._native.choices import choosing
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.annexes import contents_of
from torchcairn._state.live import with_state
from torchcairn._state.restoration import Restoration
from torchcairn._upstream.packages import compiled_model


class ModuleCopy:
    def __init__(self, model: object, options: Mapping[str, Any]) -> None:
        if type(model).__name__ == "AOTICompiledModel":
            raise InvalidArgumentError("pass the path of the package, and not the loaded model")
        self.model, self._options = model, options

    def fill(self, core: classes.Follower) -> None:
        source = new_source(os.fsdecode(wire.decode(call(core.next_path))), "latest")
        names = library_names.DiskNames()
        if not self._options["rename"]:
            names = library_names.names_on_disk(
                source, self.model, self._options, is_below_weights=True
            )
        renamed = source if names.rename or names.made else None
        with choosing(None, names.exclude, names.rename) as keys:
            found = with_state(
                lambda live: run(core.read, live, renamed, keys), self.model, restoring=True
            )
        Restoration(*found)


class PackageCopy:
    """Stands in for the loader of the model that aoti_load_package() would return."""

    def __init__(self, path: bytes, runners: int) -> None:
        self._package = run(classes.Package.open_package, path, operator.index(runners))
        self.get_call_spec, self.boxed_run = self._package.call_spec, self._package.run
        loader: Any = copy.copy(self)  # No cycle, so that the package goes with its follower.
        self.model = compiled_model(loader)

    def fill(self, core: classes.Follower) -> None:
        run(core.fill, self._package)


def copies_of(
    core: classes.Follower, model: Any, runners: int, options: Mapping[str, Any], *, evaluates: bool
) -> list[ModuleCopy] | list[PackageCopy]:
    if isinstance(model, str | os.PathLike):
        return [PackageCopy(path_argument(model), runners) for _ in range(2)]
    first = ModuleCopy(model, options)
    if isinstance(model, torch.nn.Module) or not callable(model):
        second = ModuleCopy(_duplicate(model), options)
    else:
        first, second = ModuleCopy(model(), options), ModuleCopy(model(), options)

    if evaluates:
        _evaluate([first.model, second.model])

    def compare_with(one: classes.Description) -> object:
        return with_state(
            lambda other: call(core.prepare_copies, one, other),
            second.model,
            restoring=True,
        )

    with_state(compare_with, first.model, restoring=True)
    return [first, second]


def _duplicate(model: object) -> object:
    advice = "Pass a function that makes one instead"
    copied: dict[int, Any] = {}
    try:
        with torch.no_grad():  # Or a scripted module's copy would have no leaves.
            twin = copy.deepcopy(model, copied)
    except Exception as error:
        raise InvalidArgumentError(f"cannot copy the model ({error!r}). {advice}") from error
    # Functions are not copied, so one that refers to the model would mix the two.
    holders = [it for it in copied.values() if isinstance(it, dict)]
    for name, function in (item for holder in holders for item in holder.items()):
        used = _used_by(function, set()) if isinstance(function, FunctionType) else ()
        if any(id(it) in copied for it in used):
            raise InvalidArgumentError(
                f"cannot copy the model, since its function or hook {name!r} refers to it. {advice}"
            )
    return twin


def _used_by(thing: Any, seen: set[int]) -> Iterator[object]:
    """The modules and tensors that a function has captured, or names as globals."""
    if isinstance(thing, torch.nn.Module | torch.Tensor):
        yield thing
    elif id(thing) not in seen:
        seen.add(id(thing))
        parts: list[object] = []
        if isinstance(thing, MethodType):
            parts = [thing.__self__]
        elif isinstance(thing, functools.partial):
            parts = [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, FunctionType):
            parts = gc.get_referents(*thing.__closure__ or (), thing.__defaults__)
            parts += map(thing.__globals__.get, thing.__code__.co_names)
        for part in parts:
            yield from _used_by(part, seen)


def _evaluate(models: list[object]) -> None:
    for model in contents_of(models):
        # A module of torch.export has the mode that it was exported in, and refuses another.
        with contextlib.suppress(NotImplementedError):
            if callable(evaluate := getattr(model, "eval", None)):
                evaluate()
