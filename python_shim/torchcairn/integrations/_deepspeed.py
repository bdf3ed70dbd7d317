"""What the integrations share for DeepSpeed's ZeRO."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import torchcairn as tc
from torchcairn._state.kinds.shards.zero_buffers import obstacle_in
from torchcairn._upstream.patching import replaced
from torchcairn.integrations._common import REFUSALS


def unsupported(config: Mapping[str, Any], model: torch.nn.Module) -> str | None:
    """The set-up that DeepSpeed has to save itself, if it is one."""
    if not config.get("zero_optimization", {}).get("stage"):
        return "DeepSpeed without ZeRO"
    return obstacle_in(config, model)


@contextlib.contextmanager
def loading_at_any_size(engine: Any) -> Iterator[None]:
    """The engine's load_checkpoint() then takes what DeepSpeed has saved on any number of ranks."""
    by_deepspeed = engine.load_checkpoint

    def load_checkpoint(directory: Any, tag: Any = None, **options: Any) -> Any:
        state = {"model": engine}
        if options.get("load_optimizer_states", True) and not options.get("load_module_only"):
            state["optimizer"] = engine.optimizer
        try:
            folder = Path(directory, tag or Path(directory, "latest").read_text().strip())
            is_strict = options.get("load_module_strict", True) is not False
            tc.restore(
                folder, state, select=list(state), cast=True, strict=is_strict
            ).expect_partial()
        except (*REFUSALS, tc.NotFoundError, FileNotFoundError):
            return by_deepspeed(directory, tag, **options)
        file = min(folder.glob("*_model_states.pt"))
        rest = torch.load(file, "cpu", weights_only=False, mmap=True)  # As DeepSpeed does.
        return os.fspath(file), {name: it for name, it in rest.items() if name != "module"}

    with replaced(engine, "load_checkpoint", load_checkpoint):
        yield
