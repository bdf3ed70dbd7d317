"""Modules: their keys, and the ones that insist on loading their own state."""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module, Parameter

from torchcairn import _scripted
from torchcairn._graph import TYPE_NAME, VALUE, Kind, Phase, Target, TensorTrait, Trait, join

if TYPE_CHECKING:
    from torchcairn._describe import Describer

EXTRA_STATE = "_extra_state"

# Each by the module that defines it, which is not imported unless the user has imported it.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)

# Their hooks and overrides do nothing that a restore in place would miss.
_HARMLESS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    "torch.distributed.fsdp._fully_shard",
    "torch.jit.",
)
_STATE_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")


def _wrapped_name(module: Module) -> str | None:
    for home, name, child in _WRAPPERS:
        if isinstance(module, getattr(sys.modules.get(home), name, ())):
            return child
    return None


def _unwrap(module: Module) -> Module:
    while len(module._modules) == 1 and (name := _wrapped_name(module)):
        module = getattr(module, name)
    return module


def _is_harmless(function: Any) -> bool:
    function = getattr(function, "hook", function)
    return (getattr(function, "__module__", None) or "").startswith(_HARMLESS)


@functools.lru_cache(maxsize=1024)
def _overrides_state(kind: type) -> bool:
    return not all(_is_harmless(getattr(kind, name)) for name in _STATE_METHODS)


def _loads_itself(module: Module) -> bool:
    hooks = (
        *module._state_dict_hooks.values(),
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    kind: type = type(module)
    return _overrides_state(kind) or not all(map(_is_harmless, hooks))


def _entry_traits(tensor: torch.Tensor, *, steady: bool) -> int:
    if not isinstance(tensor, Parameter):
        return TensorTrait.BUFFER
    return (TensorTrait.STEADY if steady else 0) | (
        0 if tensor.requires_grad else TensorTrait.FROZEN
    )


def versions_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict's _metadata in short: an entry that is only a version is that number."""
    return {
        path: entry["version"] if isinstance(entry, dict) and list(entry) == ["version"] else entry
        for path, entry in metadata.items()
    }


def metadata_of(versions: Mapping[str, Any]) -> OrderedDict[str, Any]:
    return OrderedDict(
        (path, entry if isinstance(entry, dict) else {"version": entry})
        for path, entry in versions.items()
    )


def describe(describer: "Describer", module: Module, key: str) -> int:
    """Adds a module as its flat state dict."""
    inner = _unwrap(module)
    if inner is not module:
        return describer.visit(inner, key, None)
    _scripted.check(module, key)
    if describer.restoring and _loads_itself(module):
        return _describe_self_loading(describer, module, key)
    node = describer.container(module, Kind.MODULE, Trait.ATTACHABLE, {})
    _add_entries(describer, node, module, key, "")
    return node


def _add_entries(describer: "Describer", node: int, module: Module, key: str, path: str) -> None:
    out = describer.out
    versions = out.nodes[node][VALUE]
    if _loads_itself(module):
        if describer.restoring:
            out.link(node, path, describer.visit(module, join(key, path), None))
            return
        state, metadata = _Names(module).state_dict()
        versions.update(
            (join(path, below), entry) for below, entry in versions_of(metadata).items()
        )
        children = {}
    else:
        for hook in module._state_dict_pre_hooks.values():
            hook(module, f"{path}." if path else "", True)
        state = {}
        module._save_to_state_dict(state, "", True)
        versions[path] = module._version
        out.modules[join(key, path)] = module
        children = module._modules

    # An average is updated outside of any optimizer step.
    steady = not out.nodes[node][TYPE_NAME].endswith("AveragedModel")
    for name, entry in state.items():
        edge = join(path, name)
        if isinstance(entry, torch.Tensor) and name != EXTRA_STATE:
            child = describer.tensor(entry, join(key, edge), _entry_traits(entry, steady=steady))
        elif name == EXTRA_STATE:
            child = describer.receiver(
                None, entry, join(key, edge), module.set_extra_state, Phase.OBJECTS
            )
        else:
            child = describer.visit(entry, join(key, edge), None)
        out.link(node, edge, child)
    for name, submodule in children.items():
        if submodule is not None:
            inner, below = _unwrap(submodule), join(path, name)
            _scripted.check(inner, join(key, below), module)
            _add_entries(describer, node, inner, key, below)


def _describe_self_loading(describer: "Describer", module: Module, key: str) -> int:
    names = _Names(module)
    state, _ = names.state_dict()
    node = describer.container(module, Kind.MODULE, Trait.RECEIVER)
    describer.fill(node, state.items(), key, None)
    describer.out.add_target(node, Target(Phase.OBJECTS, state, SelfLoading(module, names)))
    return node


class _Names:
    """Translates between keys and the names in a module's own state dict, which show wrappers."""

    def __init__(self, module: Module) -> None:
        self._module = module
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
                return prefixes[prefix] + name[len(prefix) :]
            prefix = prefix.rpartition(".")[0]
        return name

    def to_key(self, own: str) -> str:
        return self._translate(own, self._paths)

    def to_own(self, key: str) -> str:
        return self._translate(key, self._own_paths)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        module = self._module
        takes_options = _is_harmless(type(module).state_dict)
        state = module.state_dict(keep_vars=True) if takes_options else module.state_dict()
        metadata = getattr(state, "_metadata", {})
        return (
            {self.to_key(name): entry for name, entry in state.items()},
            {self.to_key(path): entry for path, entry in metadata.items()},
        )


class SelfLoading:
    """Calls load_state_dict(), and keeps it from casting or failing on what does not fit."""

    def __init__(self, module: Module, names: _Names) -> None:
        self._module = module
        self._names = names
        self._given: dict[int, torch.Tensor] = {}  # By the id of the live tensor.
        self.may_cast = False
        # By key within the module.
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.cast: list[str] = []
        self.reasons: dict[str, str] = {}

    def __call__(self, saved: Any) -> None:
        state: Any = OrderedDict((self._names.to_own(key), entry) for key, entry in saved.items())
        metadata = getattr(saved, "_metadata", {})
        state._metadata = {self._names.to_own(path): entry for path, entry in metadata.items()}
        # Registered last, so they see the state as the module's own hooks have left it.
        guards = [
            module._register_load_state_dict_pre_hook(self._guard, with_module=True)  # type: ignore[no-untyped-call]
            for module in self._module.modules()
        ]
        try:
            if _is_harmless(type(self._module).load_state_dict):
                outcome = self._module.load_state_dict(state, strict=False)
            else:
                outcome = self._call_override(state)
        finally:
            for guard in guards:
                guard.remove()
        missing = map(self._names.to_key, getattr(outcome, "missing_keys", ()))
        self.missing = [key for key in missing if key not in self.reasons]
        self.unused = [self._names.to_key(key) for key in getattr(outcome, "unexpected_keys", ())]

    def _call_override(self, state: Any) -> Any:
        parameters = inspect.signature(self._module.load_state_dict).parameters
        options = {"strict": False} if {"strict", "kwargs"} & set(parameters) else {}
        return self._module.load_state_dict(state, **options)

    def _guard(self, module: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, live in (*module._parameters.items(), *module._buffers.items()):
            saved = state.get(prefix + name)
            if (
                live is None
                or not isinstance(saved, torch.Tensor)
                or torch.nn.parameter.is_lazy(live)
            ):
                continue
            key = self._names.to_key(prefix + name)
            if saved.shape != live.shape or (saved.dtype != live.dtype and not self.may_cast):
                self.reasons[key] = f"saved {_spec(saved)}, live {_spec(live)}"
                del state[prefix + name]
                continue
            first = self._given.setdefault(id(live), saved)
            if first is not saved and not torch.equal(first.nan_to_num(), saved.nan_to_num()):
                self.reasons[key] = (
                    "it is tied to another live tensor, but their saved values differ"
                )
                del state[prefix + name]
                continue
            if saved.dtype != live.dtype:
                self.cast.append(key)
            if live.is_meta:
                materialise(live, saved.to(live.dtype))


def _spec(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def detach_meta_caches(module: Module) -> None:
    """weight_norm caches a result whose autograd graph would keep its parameters from changing."""
    for name, cached in vars(module).items():
        if isinstance(cached, torch.Tensor) and cached.is_meta and cached.grad_fn is not None:
            vars(module)[name] = cached.detach()


def materialise(live: Any, data: torch.Tensor) -> None:
    """Gives a lazy or meta tensor `data`. It stays the same object, so ties and optimizers hold."""
    if torch.nn.parameter.is_lazy(live):
        live.materialize((0,), device=data.device)
        live.data = data
        return
    if isinstance(live, Parameter):
        twin: Any = Parameter(data, live.requires_grad)
    else:
        twin = data.detach().requires_grad_(live.requires_grad)
    if type(data) is torch.Tensor and live._use_count() == 1:
        # swap_tensors() would refuse weak references, such as an LSTM's, though these stay good.
        torch._C._swap_tensor_impl(live, twin)
        return
    twin.__class__ = live.__class__
    twin.__dict__.update(live.__dict__)
    torch.utils.swap_tensors(live, twin)  # type: ignore[no-untyped-call]
