"""The options that several calls share. Their defaults and their checks are in C++."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict, TypeVar, cast

import torch

from torchcairn._api.groups import Members, ProcessGroup
from torchcairn._formats.opening import Step
from torchcairn._native import classes
from torchcairn._native.calls import call, with_options
from torchcairn._native.choices import Exclusions, Rename, Select, choosing, listed, prefixes_in
from torchcairn._native.progress import io_with_progress

_Options = TypeVar("_Options", bound=Mapping[str, Any])


class SaveOptions(TypedDict, total=False):
    """docs/guides/saving.md explains each."""

    exclude: Select
    store_as: Mapping[str, torch.dtype] | None
    inference: str | None
    group: ProcessGroup | None
    local: bool
    timeout: float
    check_replicas: bool
    memory_budget: int
    threads: int
    safetensors: Mapping[str, str] | None
    expose_assets: bool
    take_over: str | Iterable[str] | None


class GroupOptions(TypedDict, total=False):
    """docs/guides/saving.md explains each."""

    group: ProcessGroup | None
    local: bool
    timeout: float
    memory_budget: int
    threads: int


class MatchOptions(TypedDict, total=False):
    """docs/guides/saving.md explains each."""

    select: Select
    exclude: Select
    rename: Rename
    cast: bool
    device: str | torch.device | None
    broadcast: bool
    atomic: bool


class RestoreOptions(MatchOptions, GroupOptions, total=False):
    step: Step


def exclusions(options: Mapping[str, Any]) -> Exclusions:
    return list(listed(options.get("exclude")) or ())


def with_listed_exclusions(options: _Options) -> _Options:
    """They are needed twice, which an iterator would not survive."""
    return cast(_Options, {**options, "exclude": exclusions(options)})


def check_names(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def save_arguments(members: Members, options: Mapping[str, Any]) -> classes.SaveArguments:
    """Without the functions among the exclusions: describing the state applies those."""
    io, rest = _split({**options, "exclude": prefixes_in(options.get("exclude"))})
    rest["take_over"] = listed(options.get("take_over"))
    native_io = with_options(classes.IoArguments(), **io)
    return with_options(call(classes.SaveArguments, native_io, members.group), **rest)


@contextlib.contextmanager
def restore_arguments(
    members: Members, options: Mapping[str, Any]
) -> Iterator[classes.RestoreArguments]:
    """The restore has to run inside this context."""
    io, rest = _split(options)
    keys = {name: rest.pop(name, None) for name in ("select", "exclude", "rename")}
    with io_with_progress("restoring", **io) as native_io, choosing(**keys) as native_keys:
        arguments = call(classes.RestoreArguments, native_io, native_keys, *members)
        yield with_options(arguments, **rest)


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The I/O options, and all others but those that say who takes part."""
    rest = {name: it for name, it in options.items() if name not in ("group", "local")}
    return {name: rest.pop(name, None) for name in ("memory_budget", "threads")}, rest
