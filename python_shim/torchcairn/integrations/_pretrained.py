"""A model of transformers or PEFT, as the state and the files that its from_pretrained() needs."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from torchcairn.integrations._common import WEIGHTS_NAME, fits_safetensors

_ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"


def _peft_of(model: Any) -> Any:
    """The library, if this is one of its models."""
    peft = sys.modules.get("peft")
    return peft if peft is not None and isinstance(model, peft.PeftModel) else None


def _adapters_of(model: Any, weights: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Under PEFT's names, and with the model's own tensors wherever PEFT has no need to compute."""
    return {
        name: _peft_of(model).get_peft_model_state_dict(model, dict(weights), adapter_name=name)
        for name in model.peft_config
    }


def _changing_part(model: Any, weights: dict[str, Any], adapters: dict[str, Any]) -> dict[str, Any]:
    """What a resume needs. An adapter's file can lack some, such as the encoder of a prompt."""
    wanted = {id(it) for adapter in adapters.values() for it in adapter.values()}
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            wanted.update(map(id, module.buffers(recurse=False)))
    return {
        name: it
        for name, it in weights.items()
        if id(it) in wanted or getattr(it, "requires_grad", False)
    }


def state_to_restore(model: Any) -> dict[str, Any]:
    if not _peft_of(model):
        return {"model": model}
    weights = model.state_dict(keep_vars=True)
    return {"trained": _changing_part(model, weights, _adapters_of(model, weights))}


def state_to_save(model: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Also the option `safetensors`, which is empty if the model is sharded."""
    weights = model.state_dict(keep_vars=True)
    if not _peft_of(model):
        return {"model": model}, {WEIGHTS_NAME: "model"} if fits_safetensors(weights) else {}
    adapters = _adapters_of(model, weights)
    state = {"trained": _changing_part(model, weights, adapters)}
    files = {}
    seen: set[int] = set()
    for name, adapter in adapters.items():
        key = "model" if name == "default" else f"adapter_{name}"
        state[key] = adapter
        if not fits_safetensors(adapter):
            continue
        files[str(_folder_of(name) / _ADAPTER_WEIGHTS_NAME)] = key
        for weight_name, weight in adapter.items():
            # PEFT wants every name in the file, and a tied tensor would be there under one.
            if torch.is_tensor(weight) and weight.data_ptr() in seen:
                adapter[weight_name] = weight.detach().clone()
            elif torch.is_tensor(weight):
                seen.add(weight.data_ptr())
    return state, files


def _folder_of(adapter: str) -> Path:
    return Path("." if adapter == "default" else adapter)


def write_configuration(model: Any, directory: Path) -> None:
    if _peft_of(model):
        _write_adapter_configurations(model, directory)
    elif isinstance(model, transformers.PreTrainedModel):
        model.config.architectures = [_class_of(model).__name__]
        # from_pretrained() takes the weights' type from here.
        model.config.dtype = model.dtype
        if model._auto_class is not None:
            transformers.dynamic_module_utils.custom_object_save(model, directory, model.config)
        model.config.save_pretrained(directory)
        if model.can_generate():
            model.generation_config.save_pretrained(directory)


def _class_of(model: Any) -> type:
    """FSDP makes a subclass of its own."""
    return next(it for it in type(model).__mro__ if not it.__name__.startswith("FSDP"))


def _write_adapter_configurations(model: Any, directory: Path) -> None:
    base = model.get_base_model()
    cls = _class_of(base)
    for name, live in model.peft_config.items():
        config = copy.copy(live)
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        )
        origin = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        config.save_pretrained(
            str(directory / _folder_of(name)),
            auto_mapping_dict=origin if config.task_type is None else None,
        )
