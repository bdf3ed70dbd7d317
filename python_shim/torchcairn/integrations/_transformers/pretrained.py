"""A model of transformers or PEFT, as a state and as the files that from_pretrained() needs."""

import json
import sys
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

import torchcairn as tc
from torchcairn._state.kinds.modules.zero import SomeWeights
from torchcairn.integrations._common import WEIGHTS_NAME

_INDEX_NAME = f"{WEIGHTS_NAME}.index.json"
Files = dict[str, dict[str, torch.Tensor]]


def is_peft(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def state_to_restore(model: Any, engine: Any) -> dict[str, Any]:
    """`engine` is DeepSpeed's for the model, or None."""
    return {"trained" if is_peft(model) else "model": model if engine is None else engine}


def state_to_save(model: Any, engine: Any) -> dict[str, Any]:
    """Of a PeftModel, what changes under its own names, and each adapter under PEFT's."""
    if not is_peft(model):
        return state_to_restore(model, engine)
    weights, state = model.state_dict(keep_vars=True), {}
    for name in model.peft_config:
        state["model" if name == "default" else f"adapter_{name}"] = sys.modules[
            "peft"
        ].get_peft_model_state_dict(model, dict(weights), adapter_name=name)
    # An adapter's file can lack some, such as the encoder of a prompt.
    wanted = {id(it) for adapter in state.values() for it in adapter.values()}
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            wanted.update(map(id, module.buffers(recurse=False)))
    trained = {
        name: it
        for name, it in weights.items()
        if id(it) in wanted or getattr(it, "requires_grad", False)
    }
    state = {"trained": trained, **state}
    return (
        state if engine is None else {name: SomeWeights(engine, it) for name, it in state.items()}
    )


def weights_without_data(model: Any) -> dict[str, Any]:
    """With these, save_pretrained() writes all of a sharded model but its weights."""
    weights = model.state_dict(keep_vars=True) if is_peft(model) else {}
    return {
        name: torch.empty(getattr(it, "ds_shape", it.shape), device="meta")
        for name, it in weights.items()
    }


def take_written_weights(folder: Path) -> Files:
    """Out of a file that a subclass has written, so that the state has them too."""
    if not (folder / WEIGHTS_NAME).is_file():
        return {}
    with safetensors.safe_open(folder / WEIGHTS_NAME, "pt") as file:
        if set(file.metadata() or ()) - {"format"}:
            return {}
        weights = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    (folder / WEIGHTS_NAME).unlink()
    return {WEIGHTS_NAME: weights}


def weights_in(files: Files) -> dict[str, torch.Tensor]:
    return {
        key: it for name in files if name.startswith("model") for key, it in files[name].items()
    }


def are_views_of(model: Any, weights: dict[str, torch.Tensor]) -> bool:
    """Not so where the library stacks, splits or transposes as it saves."""
    live = {_view(it) for it in model.state_dict().values() if torch.is_tensor(it)}
    return all(_view(it) in live for it in weights.values())


def _view(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def with_frozen_part_apart(model: Any, files: Files, folder: Path) -> Files:
    """As a shard of its own, which steps can share."""
    frozen = {_view(it) for it in model.parameters() if not it.requires_grad}
    parts: Files = {}
    for key, weight in files.get(WEIGHTS_NAME, {}).items():
        name = f"model-0000{1 if _view(weight) in frozen else 2}-of-00002.safetensors"
        parts.setdefault(name, {})[key] = weight
    if len(parts) <= 1:
        return files
    index = {"metadata": {}, "weight_map": {key: name for name in parts for key in parts[name]}}
    (folder / _INDEX_NAME).write_text(json.dumps(index, indent=2))
    return parts


def has_other_names(model: Any, folder: str) -> bool:
    """The Trainer would pass over such weights, and go on from those that the model has."""
    files = [it for name in (WEIGHTS_NAME, _INDEX_NAME) if (it := Path(folder, name)).exists()]
    if not (files and isinstance(model, transformers.PreTrainedModel)):
        return False
    return bool(tc.inspect(files[0]).tensors.keys() - model.state_dict().keys())
