"""Makes the draft of a checkpoint that has Accelerate's own files."""

import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from accelerate import checkpointing
from accelerate.utils import broadcast_object_list
from torch.distributed.tensor import DTensor

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._upstream.accelerate_internals import registered_with
from torchcairn._upstream.omegaconf_parts import is_config
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn._upstream.torch_files import is_ordinary, pickled
from torchcairn.integrations._accelerate.state import counters_of, has_shards, numbered, state_of

STOCK_FILES = (
    *("model.safetensors", "model_[0-9]*.safetensors", "pytorch_model*", "optimizer*.bin"),
    *("optimizer_[0-9]", "scheduler*.bin", "sampler*.bin", "dl_state_dict*.bin", "scaler.pt"),
    *("latest", "zero_to_*.py"),
    *("random_states_*.pkl", "custom_checkpoint_*.pkl"),
)


def saves_alone(accelerator: Any) -> bool:
    """Some scripts call save_state() on the main process only."""
    return accelerator.num_processes == 1 or bool(accelerator.checkpoint_options.get("local"))


def fill(
    draft: Draft,
    accelerator: Any,
    watched: Sequence[PreparedLoader],
    path: str,
    *,
    may_defer: bool,
    safe_serialization: bool,
) -> None:
    """Without `may_defer`, Accelerate writes the large files too."""
    own = registered_with(accelerator)
    folder = str(draft.make_folder(path, is_bulky=bool(own.save_hooks) or not may_defer))
    sharded = own.models if has_shards(accelerator) else []
    weights = [] if sharded else [accelerator.get_state_dict(it, unwrap=False) for it in own.models]
    kept = _run_hooks(accelerator, weights, path, folder)
    draft.release_siblings(path)
    defers = may_defer and None not in kept
    checkpointing.save_accelerator_state(
        folder,
        *(([], []) if defers else (weights, own.optimizers)),
        *(own.schedulers, own.loaders, accelerator.process_index),
        *(accelerator.step, accelerator.scaler),
        safe_serialization=safe_serialization,
    )
    if defers:
        models = sharded or [own.models[i] for i in kept if i is not None]
        draft.state = state_of(accelerator, models) | numbered("object", own.objects)
        if watched:
            positions = tc.Value([it.position() for it in watched])
            draft.state["order"] = tc.PerRank(positions, resize="keep")
        if accelerator.is_main_process:  # As in Accelerate, only its counters are saved.
            draft.state |= counters_of(accelerator, watched)
            _name_files(draft, accelerator, weights, safe_serialization)
    else:
        for i, thing in enumerate(own.objects):
            checkpointing.save_custom_state(thing, folder, i)
    draft.metadata = {"entries": list(draft.state), "objects": len(own.objects)}
    if not saves_alone(accelerator):
        draft.gather()
    for file in draft.files:  # Accelerate would write over a hook's file of the same name.
        Path(folder, file.name).unlink(missing_ok=True)


def _run_hooks(accelerator: Any, weights: list[Any], path: str, folder: str) -> list[int | None]:
    """For each of the weights that are left, its model's index, or None if a hook has edited it."""
    own, originals = registered_with(accelerator), [dict(it) for it in weights]
    if own.save_hooks and accelerator.is_main_process:
        _bring_along_hooks_files(path, folder)
    for hook in own.save_hooks:
        hook(own.models, weights, folder)
    kept = [
        next((i for i, original in enumerate(originals) if _are_same(original, it)), None)
        for it in weights
    ]
    if not saves_alone(accelerator):  # A hook may take the weights on the first process alone.
        (kept,) = broadcast_object_list([kept])
    return kept


def _bring_along_hooks_files(path: str, folder: str) -> None:
    """In a directory that is saved to again, a hook finds what it wrote there before."""
    if not Path(path).is_dir() or tc.standing(path) != "committed":
        return
    for name in tc.inspect(path).assets:
        if Path(path, name).is_file() and not any(fnmatchcase(name, it) for it in STOCK_FILES):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(path, name), Path(folder, name))


def _are_same(one: Mapping[str, Any], other: Any) -> bool:
    return list(one) == list(other) and all(one[key] is other[key] for key in one)


def _name_files(
    draft: Draft, accelerator: Any, weights: list[Any], safe_serialization: bool
) -> None:
    for name, tensors in numbered("model", weights).items():
        if safe_serialization and all(map(is_ordinary, tensors.values())):
            first_names = {
                (it.data_ptr(), it.shape, it.stride()) if it.numel() else key: key
                for key, it in reversed(tensors.items())
            }
            untied = {key: tensors[key] for key in reversed(first_names.values())}
            draft.add_safetensors(f"{name}.safetensors", untied)
        else:
            draft.add_torch_file(f"pytorch_{name}.bin", *pickled(tensors))
    own = registered_with(accelerator)
    if not has_shards(accelerator):
        for name, optimizer in numbered("optimizer", own.optimizers).items():
            draft.add_torch_file(f"{name}.bin", *pickled(optimizer.state_dict()))
    for i, state in enumerate(it.state_dict() for it in own.objects):
        if not _holds_dtensor(state):
            draft.add_torch_file(f"custom_checkpoint_{i}.pkl", *pickled(state))


def _holds_dtensor(thing: Any) -> bool:
    if isinstance(thing, Mapping | list | tuple) and not is_config(thing):
        return any(map(_holds_dtensor, thing.values() if isinstance(thing, Mapping) else thing))
    return isinstance(thing, DTensor)
