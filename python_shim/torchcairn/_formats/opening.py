"""Opens a checkpoint for the native calls."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import torch

from torchcairn._formats.allowed_classes import load_with_torch
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, path_argument, run
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.keys import join
from torchcairn._state.kinds.configurations import is_configuration

Step = Literal["latest", "best"] | int
Steps = Step | Iterable[Step]


def new_source(
    path: StrPath, step: Step, wanted: object = None, ranks: int | None = None
) -> classes.Source:
    """The keys in a list `wanted` say which files of a trainer's directory count."""
    keys = [wire.utf8(it) for it in wanted if isinstance(it, str)] if type(wanted) is list else []
    if ranks is not None and type(ranks) is not int:
        raise InvalidArgumentError(f"ranks takes a number, not {ranks!r}")
    return classes.Source(path_argument(path), _step_text(step), keys, ranks)


def open_source(
    path: StrPath, step: Step = "latest", wanted: object = None, ranks: int | None = None
) -> classes.Source:
    source = new_source(path, step, wanted, ranks)
    open_ahead(source)
    return source


def open_sources(
    paths: Sequence[StrPath], step: Steps, wanted: object, ranks: int | None = None
) -> list[classes.Source]:
    pairs = wire.decode(
        run(classes.Source.addresses, [*map(path_argument, paths)], step_texts(step))
    )
    return [open_source(os.fsdecode(path), one, wanted, ranks) for path, one in pairs]


def step_texts(step: Steps) -> list[str]:
    steps = list(step) if isinstance(step, Iterable) and not isinstance(step, str) else [step]
    if not steps:
        raise InvalidArgumentError("step is empty. Name some steps, or leave it out")
    return [*map(_step_text, steps)]


def _step_text(step: object) -> str:
    if isinstance(step, str):
        return step
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise InvalidArgumentError(f"step takes 'latest', 'best' or a number, not {step!r}")
    return str(operator.index(step))


def open_ahead(source: classes.Source, live: object = None) -> None:
    """`live` is the state that is to be restored, if any."""
    as_saved = [wire.utf8(key) for key in _keys_of_own_loaders(live, "", set())]
    for path in wire.decode(run(source.open_ahead, as_saved)):
        load_with_torch(source, path)


def _keys_of_own_loaders(live: object, key: str, seen: set[int]) -> Iterator[str]:
    """Of what hands its state to the user's code, which may pass it to set_state_dict()."""
    if isinstance(live, Mapping) and not is_configuration(live) and id(live) not in seen:
        seen.add(id(live))
        for name, item in live.items():
            if isinstance(name, str) and not torch.is_tensor(item):
                yield from _keys_of_own_loaders(item, join(key, name), seen)
    elif hasattr(type(live), "load_state_dict") and not (
        isinstance(live, torch.nn.Module) or hasattr(live, "param_groups")
    ):
        yield key
