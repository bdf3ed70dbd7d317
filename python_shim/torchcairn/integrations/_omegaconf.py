"""OmegaConf's configurations, read without running a resolver, which may fetch a secret."""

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


def with_context(config: Any) -> tuple[Any, list[Any]]:
    """What its interpolations need of the configuration that it is a part of, and its path there.

    Of the rest, only entries are kept whose names occur in it, or in another entry that is kept.
    """
    part = as_written(config)
    if "${" not in repr(part):
        return part, []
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
    return whole, [name for _, name in reversed(holders)]


def _words_in(written: Any) -> set[str]:
    """Those of its values, which is where the names of other entries can occur."""
    if isinstance(written, dict | list | tuple):
        items = written.values() if isinstance(written, dict) else written
        return set().union(*map(_words_in, items))
    return {str(written), *re.findall(r"""[^\s${}:,.\[\]'"]+""", str(written))}


def _around(part: Any, holder: Any, name: Any, words: set[str]) -> Any:
    if isinstance(holder, dict):
        return {key: it for key, it in holder.items() if str(key) in words} | {name: part}
    return [*holder[:name], part, *holder[name + 1 :]]
