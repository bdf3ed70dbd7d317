"""The private parts of PyTorch's modules. Getters, unlike functions, cost a large model no time."""

from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch.nn import Module

EXTRA_STATE = "_extra_state"  # Its name in a state dict.
METADATA = "_metadata"  # The attribute of a state dict that has the modules' versions.
SAVE_OWN_ENTRIES = "_save_to_state_dict"
STATE_METHODS = ("state_dict", "load_state_dict", SAVE_OWN_ENTRIES, "_load_from_state_dict")
# Each wrapper's Python module, its class, and its attribute for the wrapped module.
COMPILED = ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod")
RECOMPUTED = (
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "ActivationWrapper",
    "_checkpoint_wrapped_module",
)

# The first three are dicts by name, which have None for what is unset.
children_of = attrgetter("_modules")
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
transient_names = attrgetter("_non_persistent_buffers_set")
version_of = attrgetter("_version")
native_module = attrgetter("_c")  # Of a ScriptModule.
hooks_before_save = attrgetter("_state_dict_pre_hooks")
hooks_after_save = attrgetter("_state_dict_hooks")
hooks_before_load = attrgetter("_load_state_dict_pre_hooks")
hooks_after_load = attrgetter("_load_state_dict_post_hooks")

# These take a module's __dict__.
extras_in = itemgetter("_buffers", "_non_persistent_buffers_set", "_state_dict_hooks")
resharding_hooks_in = itemgetter(
    "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)
members_in = itemgetter("_parameters", "_modules")


def member_named(thing: object, name: str) -> object:
    """The submodule, parameter or buffer, if `thing` is a module that has one."""
    attributes = getattr(thing, "__dict__", {})
    holders = (attributes.get(part, {}) for part in ("_modules", "_parameters", "_buffers"))
    return next((holder[name] for holder in holders if name in holder), None)


def all_children_of(module: Module) -> Any:
    """Python does not list the submodules that freezing has preserved."""
    if not isinstance(module, torch.jit.ScriptModule):
        return module._modules
    listed = dict(module._modules.items())
    native = torch._C.ModuleDict(module._c).items()
    wrap: Any = torch.jit._recursive.wrap_cpp_module
    return listed | {name: wrap(it) for name, it in native if name not in listed}


def computed_attributes(module: Module) -> set[str | None]:
    """The names of what weight normalisation, pruning and an RNN compute anew before use."""
    hooks = module._forward_pre_hooks.values()
    names = {getattr(it, "name", None) or getattr(it, "_tensor_name", None) for it in hooks}
    return names | {"_flat_weights"} if isinstance(module, torch.nn.RNNBase) else names


def has_optional_buffers(module: Module) -> bool:
    """Whether a buffer that is None says that the module does without it."""
    layers = torch.nn.modules
    return isinstance(module, (layers.batchnorm._NormBase, layers.loss._Loss))


def call_before_load(module: Any, hook: Any) -> Any:
    """Returns the hook's handle. The hook's first argument is the module."""
    return module._register_load_state_dict_pre_hook(hook, with_module=True)
