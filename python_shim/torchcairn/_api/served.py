"""The two copies of a model that a follower keeps."""

import copy
import operator
import os
from typing import Any

import torch

from torchcairn._native import classes
from torchcairn._native.calls import call, path_argument, run
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.live import with_state
from torchcairn._state.restoration import Restoration


class ModuleCopy:
    def __init__(self, model: object) -> None:
        if type(model).__name__ == "AOTICompiledModel":
            raise InvalidArgumentError("pass the path of the package, and not the loaded model")
        self.model = model

    def fill(self, core: classes.Follower) -> None:
        Restoration(*with_state(lambda live: run(core.read, live), self.model, restoring=True))


class PackageCopy:
    """It stands in for the loader of the model that aoti_load_package() would return."""

    def __init__(self, path: bytes, runners: int) -> None:
        from torch.export.pt2_archive._package import AOTICompiledModel  # noqa: PLC0415 - Slow.

        self._package = run(classes.Package.open, path, operator.index(runners))
        self.get_call_spec, self.boxed_run = self._package.call_spec, self._package.run
        loader: Any = copy.copy(self)  # No cycle, so that the package goes with its follower.
        self.model = AOTICompiledModel(loader)

    def fill(self, core: classes.Follower) -> None:
        run(core.fill, self._package)


def copies_of(model: Any, runners: int) -> list[ModuleCopy] | list[PackageCopy]:
    if isinstance(model, str | os.PathLike):
        return [PackageCopy(path_argument(model), runners) for _ in range(2)]
    first = ModuleCopy(model)
    if isinstance(model, torch.nn.Module) or not callable(model):
        second = ModuleCopy(_duplicate(model))
    else:
        first, second = ModuleCopy(model()), ModuleCopy(model())

    def compare_with(one: classes.Description) -> object:
        return with_state(
            lambda other: call(classes.Follower.check_apart, one, other),
            second.model,
            restoring=True,
        )

    with_state(compare_with, first.model, restoring=True)
    return [first, second]


def _duplicate(model: object) -> object:
    try:
        with torch.no_grad():  # Or a scripted module's copy would have no leaves.
            return copy.deepcopy(model)
    except Exception as error:
        raise InvalidArgumentError(
            f"cannot copy the model ({error!r}). Pass a function that makes one instead"
        ) from error
