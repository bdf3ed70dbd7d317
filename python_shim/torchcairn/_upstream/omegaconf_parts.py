"""OmegaConf's configurations, read without running a resolver, which may fetch a secret."""

import functools
import operator
import re
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any


def is_config(thing: object) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and bool(library.OmegaConf.is_config(thing))


def as_written(config: Any) -> Any:
    """As plain containers, with the text of each interpolation."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


class Unresolved(MutableMapping[Any, Any]):
    """A view of a DictConfig, whose interpolations read as their text."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._written = as_written(config)

    def __getitem__(self, name: Any) -> Any:
        written = self._written[name]
        return self._config[name] if isinstance(written, dict | list) else written

    def __setitem__(self, name: Any, value: Any) -> None:
        self._config[name] = self._written[name] = value

    def __delitem__(self, name: Any) -> None:
        del self._config[name], self._written[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._written)

    def __len__(self) -> int:
        return len(self._written)


class PartsCutLoose:
    """For one pickle: gives what to write in the place of a part of a configuration, or None."""

    def __init__(self) -> None:
        self._roots: list[Any] = []  # Of the configurations that are being written whole.

    def __call__(self, thing: Any) -> Any:
        if not is_config(thing) or any(thing._get_root() is it for it in self._roots):
            return None
        loose = None if thing._get_parent() is None else _cut_loose(thing)
        self._roots.append((thing if loose is None else loose)._get_root())
        return loose


def _cut_loose(config: Any) -> Any:
    """A pickle of a part would hold the whole configuration, with any secret in that.

    Of the rest, this keeps only entries whose names occur in the part, or in another that is kept.
    """
    create, part = sys.modules["omegaconf"].OmegaConf.create, as_written(config)
    if "${" not in repr(part):
        return create(part)
    # The part may be an edited copy, which still has the original's parent.
    holders: list[tuple[Any, Any]] = []
    while (parent := config._get_parent()) is not None:
        holders.append((as_written(parent), config._key()))
        config = parent
    words: set[str] = set()
    whole = part
    while not (found := _words_in(whole)) <= words:
        words |= found
        whole = part
        for holder, name in holders:
            whole = _around(whole, holder, name, words)
    return functools.reduce(
        operator.getitem, [name for _, name in reversed(holders)], create(whole)
    )


def _words_in(written: Any) -> set[str]:
    """Only values count, since only there can the names of other entries occur."""
    if isinstance(written, dict | list | tuple):
        items = written.values() if isinstance(written, dict) else written
        return set().union(*map(_words_in, items))
    return {str(written), *re.findall(r"""[^\s${}:,.\[\]'"]+""", str(written))}


def _around(part: Any, holder: Any, name: Any, words: set[str]) -> Any:
    if isinstance(holder, dict):
        return {key: it for key, it in holder.items() if str(key) in words} | {name: part}
    return [*holder[:name], part, *holder[name + 1 :]]
