"""What an Accelerator keeps under private names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchcairn._upstream.patching import replaced


class Registered(NamedTuple):
    """All that save_state() and load_state() go through."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]
    save_hooks: list[Callable[..., object]]
    load_hooks: list[Callable[..., object]]


def registered_with(accelerator: Any) -> Registered:
    return Registered(
        accelerator._models,
        accelerator._optimizers,
        accelerator._schedulers,
        accelerator._dataloaders,
        accelerator._custom_objects,
        list(accelerator._save_model_state_pre_hook.values()),
        list(accelerator._load_model_state_pre_hook.values()),
    )


@contextlib.contextmanager
def after_load_hooks(accelerator: Any, models: list[Any]) -> Iterator[None]:
    """load_state() then runs no hook again, and loads only the `models` that the hooks left."""
    with (
        replaced(accelerator, "_models", models),
        replaced(accelerator, "_load_model_state_pre_hook", {}),
    ):
        yield
