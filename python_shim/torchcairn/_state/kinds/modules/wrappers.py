"""Wrappers such as DistributedDataParallel, which add nothing to keys."""

import sys
from collections.abc import Iterator, Mapping

from torch.nn import Module

from torchcairn._state.keys import join
from torchcairn._upstream.modules import COMPILED, RECOMPUTED, children_of

# Each by the module that defines it, which is not imported unless the user has imported it.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("deepspeed", "DeepSpeedEngine", "module"),
    COMPILED,
    RECOMPUTED,
)


def is_wrapper_class(cls: type) -> bool:
    return any(issubclass(cls, getattr(sys.modules.get(it), name, ())) for it, name, _ in _WRAPPERS)


def _wrapped_name(module: Module) -> str | None:
    for home, name, child in _WRAPPERS:
        if isinstance(module, getattr(sys.modules.get(home), name, ())):
            return child
    return None


def wrappers_around(module: Module) -> Iterator[tuple[Module, Module]]:
    """Each wrapper with the module that it wraps, from the outside in."""
    while len(children_of(module)) == 1 and (name := _wrapped_name(module)):
        yield module, (module := getattr(module, name))


def unwrap(module: Module) -> Module:
    return [module, *(inner for _, inner in wrappers_around(module))][-1]


class Names:
    """Translates between keys and the names in a module's own state dict, which show wrappers."""

    def __init__(self, module: Module) -> None:
        self._own_paths = dict(self._wrapped_paths(module, "", ""))
        self._paths = {own: path for path, own in self._own_paths.items()}

    def _wrapped_paths(self, module: Module, path: str, own: str) -> Iterator[tuple[str, str]]:
        while name := _wrapped_name(module):
            # Activation checkpointing takes its wrapper's name out of the state dict.
            own = own if name == RECOMPUTED[-1] else join(own, name)
            module = getattr(module, name)
        if path != own:
            yield path, own
        for name, child in children_of(module).items():
            if child is not None:
                yield from self._wrapped_paths(child, join(path, name), join(own, name))

    @staticmethod
    def _translate(name: str, prefixes: Mapping[str, str]) -> str:
        prefix = name
        while prefixes and prefix:
            if prefix in prefixes:
                return join(prefixes[prefix], name[len(prefix) + 1 :])
            prefix = prefix.rpartition(".")[0]
        return name

    def to_key(self, own: str) -> str:
        return self._translate(own, self._paths)

    def to_own(self, key: str) -> str:
        return self._translate(key, self._own_paths)
