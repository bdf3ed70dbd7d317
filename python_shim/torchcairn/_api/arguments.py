"""The options that several calls share. Their defaults and their checks are in C++."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, TypeVar, cast

import torch

from torchcairn._api.groups import Members, ProcessGroup
from torchcairn._native import classes
from torchcairn._native.calls import call

Select = str | Iterable[str] | None
_Options = TypeVar("_Options", bound=Mapping[str, Any])


class SaveOptions(TypedDict, total=False):
    """docs/python.md explains each."""

    exclude: Select
    store_as: Mapping[str, torch.dtype] | None
    inference: str | None
    group: ProcessGroup | None
    local: bool
    timeout: float
    check_replicas: bool
    memory_budget: int
    threads: int


class MatchOptions(TypedDict, total=False):
    """docs/python.md explains each."""

    select: Select
    exclude: Select
    rename: Mapping[str, str] | None
    cast: bool
    device: str | torch.device | None
    broadcast: bool


class RestoreOptions(MatchOptions, total=False):
    group: ProcessGroup | None
    local: bool
    timeout: float
    memory_budget: int
    threads: int


def selection(select: Select) -> list[str] | None:
    if select is None:
        return None
    return [select] if isinstance(select, str) else list(select)


def exclusions(options: Mapping[str, Any]) -> list[str]:
    return selection(options.get("exclude")) or []


def with_listed_exclusions(options: _Options) -> _Options:
    """They are needed twice, which an iterator would not survive."""
    return cast(_Options, {**options, "exclude": exclusions(options)})


def check_names(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def save_arguments(members: Members, options: Mapping[str, Any]) -> classes.SaveArguments:
    io, rest = _split(options)
    return call(classes.SaveArguments, io, members.group, **rest)


def restore_arguments(members: Members, options: Mapping[str, Any]) -> classes.RestoreArguments:
    io, rest = _split({**options, "select": selection(options.get("select"))})
    return call(classes.RestoreArguments, io, *members, **rest)


def _split(options: Mapping[str, Any]) -> tuple[classes.IoArguments, dict[str, Any]]:
    """The I/O options, and all others but those that say who takes part."""
    rest = {name: it for name, it in options.items() if name not in ("group", "local")}
    io = {name: rest.pop(name, None) for name in ("memory_budget", "threads")}
    return call(classes.IoArguments, **io), rest
