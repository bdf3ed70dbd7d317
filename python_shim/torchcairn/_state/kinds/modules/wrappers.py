"""Wrappers such as DistributedDataParallel, which add nothing to keys."""

import sys
from collections.abc import Iterator, Mapping

from torch.nn import Module

from torchcairn._state.keys import join

# Each by the module that defines it, which is not imported unless the user has imported it.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("deepspeed", "DeepSpeedEngine", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


def is_wrapper_class(cls: type) -> bool:
    return any(issubclass(cls, getattr(sys.modules.get(it), name, ())) for it, name, _ in _WRAPPERS)


def _wrapped_name(module: Module) -> str | None:
    for home, name, child in _WRAPPERS:
        if isinstance(module, getattr(sys.modules.get(home), name, ())):
            return child
    return None


def wrappers_around(module: Module) -> Iterator[tuple[Module, Module]]:
    """Each with what it wraps, from the outside in."""
    while len(module._modules) == 1 and (name := _wrapped_name(module)):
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
            # This one takes itself out of the state dict.
            own = own if name == "_checkpoint_wrapped_module" else join(own, name)
            module = getattr(module, name)
        if path != own:
            yield path, own
        for name, child in module._modules.items():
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
