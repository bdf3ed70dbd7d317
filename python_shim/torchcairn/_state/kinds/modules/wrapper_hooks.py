"""The user's hooks on a wrapper, such as DistributedDataParallel. The wrapper itself is not saved.

Most such hooks only take the wrapper's prefix off the keys, or put it back, and are not needed.
"""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.kinds.modules.own_loading import home_of
from torchcairn._state.kinds.modules.wrappers import wrappers_around
from torchcairn._state.walk import is_dense
from torchcairn._upstream.modules import hooks_after_load, hooks_after_save


class WrapperHooks:
    def __init__(self) -> None:
        self._restored: dict[int, Module] = {}

    def note(self, module: Module, *, restoring: bool) -> None:
        for wrapper, inner in wrappers_around(module):
            makers = (wrapper.state_dict, *hooks_after_save(wrapper).values())
            if restoring:
                self._restored[id(wrapper)] = wrapper
            elif not all(home_of(it).startswith(("torch.", "deepspeed.")) for it in makers):
                _refuse_additions(wrapper, inner.state_dict())

    def after_restore(self) -> None:
        """Runs the hooks that follow a load, such as one that refreshes a cache."""
        for wrapper in reversed(self._restored.values()):
            for hook in hooks_after_load(wrapper).values():
                hook(wrapper, Module().load_state_dict({}))


def _refuse_additions(wrapper: Module, kept: Mapping[str, Any]) -> None:
    addresses = {it.data_ptr() for it in kept.values() if is_dense(it)}
    for name, entry in wrapper.state_dict().items():
        parts = name.split(".")
        if any(".".join(parts[first:]) in kept for first in range(len(parts))):
            continue
        if not (is_dense(entry) and entry.data_ptr() in addresses):
            raise UnsupportedError(
                f"cannot checkpoint {name!r}: only the {type(wrapper).__name__} around a module "
                "has it, and wrappers are not saved. Put the hook or the state_dict() that adds "
                "it on the module inside"
            )
