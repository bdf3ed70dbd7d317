"""What vLLM's own loading and reloading of a model leave open."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

from torchcairn._upstream.patching import replaced


@contextlib.contextmanager
def as_if_reloading(model: torch.nn.Module) -> Iterator[None]:
    """vLLM plans only in a reload, when tensors are laid out as new ones are."""
    marks: list[tuple[Any, str]] = [(model, "_ckpt_param_names"), (model, "_direct_reload_begun")]
    marks += [(tensor, "_ckpt") for _, tensor in loadable_tensors(model)]
    with contextlib.ExitStack() as stack:
        for owner, name in marks:
            stack.enter_context(replaced(owner, name, True))
        yield


@contextlib.contextmanager
def packing_experts(model: torch.nn.Module) -> Iterator[None]:
    """Around the end of a reload, in which vLLM forgets to pack experts for its CPU kernels."""
    name = "process_weights_after_loading"
    unpacked: dict[torch.nn.Module, Any] = {}

    def pack(original: Any, layer: torch.nn.Module) -> None:
        unpacked.pop(layer, None)
        original(layer)

    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
            experts = getattr(kernel, "fused_experts", None)
            if type(experts).__name__.endswith("CPUUnquantizedExperts"):
                original = unpacked[layer] = getattr(experts, name)
                stack.enter_context(replaced(experts, name, functools.partial(pack, original)))
        yield
    for layer, original in unpacked.items():
        original(layer)
