"""An Accelerator's objects, under the keys that they have in a checkpoint."""

from collections.abc import Sequence
from typing import Any

import torchcairn as tc
from torchcairn._state.kinds.shards.zero_buffers import is_engine
from torchcairn._upstream.accelerate_internals import registered_with
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn.integrations._common import is_sharded


def numbered(name: str, things: list[Any]) -> dict[str, Any]:
    return {f"{name}_{i}" if i else name: it for i, it in enumerate(things) if it is not None}


def has_shards(accelerator: Any) -> bool:
    own = registered_with(accelerator)
    return any(map(is_sharded, (*own.models, *own.optimizers)))


def state_of(accelerator: Any, models: list[Any]) -> dict[str, Any]:
    def position_of(loader: Any) -> Any:
        if not getattr(loader, "use_stateful_dataloader", False):
            return None
        position = {"position": loader}
        return position if accelerator.checkpoint_options.get("local") else tc.PerRank(position)

    def unwrapped(model: Any) -> Any:
        return (
            model if is_engine(model) else accelerator.unwrap_model(model, keep_torch_compile=False)
        )

    own = registered_with(accelerator)
    return {
        **numbered("model", [*map(unwrapped, models)]),
        **numbered("optimizer", own.optimizers),
        **numbered("loader", [*map(position_of, own.loaders)]),
        "rng": tc.RNG(),
    }


def counters_of(accelerator: Any, watched: Sequence[PreparedLoader]) -> dict[str, Any]:
    return {
        **numbered("scheduler", registered_with(accelerator).schedulers),
        **numbered("scaler", [accelerator.scaler]),
        "epochs": tc.Value([it.epoch() for it in watched]),
        "step": accelerator.step,
    }
