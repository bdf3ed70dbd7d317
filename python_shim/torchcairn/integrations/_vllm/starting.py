"""The load format."""

import dataclasses
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

import torchcairn as tc
from torchcairn.integrations._vllm.receiver import Receiver

_OPTIONS = ("path", "step", "select", "exclude")


def load_weights(load_config: Any, model: Any, model_config: Any) -> None:
    config, options = get_current_vllm_config(), dict(load_config.model_loader_extra_config)
    if unknown := options.keys() - _OPTIONS:
        raise tc.InvalidArgumentError(
            f"model_loader_extra_config takes {', '.join(_OPTIONS)}, and not {min(unknown)!r}"
        )
    if model_config is getattr(config.speculative_config, "draft_model_config", None):
        usual = dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={})
        get_model_loader(usual).load_weights(model, model_config)
        return
    path, step = options.pop("path", model_config.model), options.pop("step", "latest")
    Receiver(model, config, options).start(path, step)
