"""The names that Hugging Face's libraries give tensors in their files.

None of them is imported here: a live model of theirs means that its library is loaded.
"""

import copy
import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchcairn._native import classes, wire
from torchcairn._native.calls import run
from torchcairn._native.choices import prefixes_in
from torchcairn._native.errors import MismatchError, NotFoundError
from torchcairn._state.cuts import Traced, cutouts_of
from torchcairn._state.keys import is_under, join
from torchcairn._state.kinds.configurations import is_configuration
from torchcairn._state.kinds.modules.own_loading import loads_itself
from torchcairn._state.kinds.modules.wrappers import Names, unwrap
from torchcairn._upstream import pretrained_models

# Buffers that older releases of transformers stored, and that newer ones compute.
_COMPUTED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
# Where a PeftModel has its base. A model that transformers has given an adapter saves as one.
_WRAPPED = "base_model.model"
# The projections of an attention block, as diffusers once named them.
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@dataclass
class DiskNames:
    """Options for a restore."""

    rename: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    made: dict[str, Traced] = field(default_factory=dict)  # Of several saved tensors, or of parts.
    left_alone: list[str] = field(default_factory=list)  # What the user excludes.


_Shapes = dict[str, list[int]]


def _is_a(thing: object, library: str, name: str) -> bool:
    return any(
        it.__name__ == name and it.__module__.startswith(library) for it in type(thing).__mro__
    )


def _numbered_modules(model: Any) -> dict[str, str]:
    """The folders of a SentenceTransformer's modules, with their keys."""
    return {f"{key}_{type(it).__name__}": key for key, it in model.named_children()}


def _is_sentence_model(thing: object) -> bool:
    return _is_a(thing, "sentence_transformers", "SentenceTransformer")


def parts_wanted_by(state: object) -> list[Any]:
    """What to read of a directory that has a file or a folder for each object."""
    if _is_sentence_model(state):
        return ["model", *_numbered_modules(state)]
    return list(state) if isinstance(state, Mapping) else []


def _library_models(state: Any) -> Iterator[tuple[str, Any]]:
    has_parts = isinstance(state, Mapping) and not is_configuration(state)
    for key, thing in state.items() if has_parts else [("", state)]:
        if not isinstance(thing, torch.nn.Module):
            continue
        model = unwrap(thing)
        if (
            _is_a(model, "transformers", "PreTrainedModel")
            or _is_a(model, "peft", "PeftModel")
            or _is_a(model, "diffusers", "ModelMixin")
            or _is_sentence_model(model)
        ):
            yield str(key), model


def names_on_disk(
    source: classes.Source,
    state: object,
    options: Mapping[str, Any],
    *,
    is_warm: bool = False,
    is_below_weights: bool = False,
) -> DiskNames:
    """For a checkpoint that a library has written. One of a module as such needs none."""
    names, models = (
        DiskNames(left_alone=prefixes_in(options["exclude"])),
        list(_library_models(state)),
    )
    # A warm start goes from one head to another, whoever has saved it.
    is_any = is_warm and all(_is_a(it, "transformers", "PreTrainedModel") for _, it in models)
    saved, weights = wire.decode(run(source.flat_shapes, is_any)) if models else ({}, "")
    top = (
        next(iter(prefixes_in(options.get("select"))), weights)
        if is_warm or is_below_weights
        else ""
    )
    saved = _below(saved, top)
    for key, model in models if saved else ():
        if _is_sentence_model(model):
            _add_sentence_model(names, saved, key, model)
        elif _is_a(model, "diffusers", "ModelMixin"):
            _add_old_attention(names, _below(saved, key), key, model)
        elif adapter := _adapter_to_fill(model, _below(saved, key)):
            _check_scaling(source, model.peft_config[adapter])
            _add_adapter(names, _below(saved, key), key, model, adapter)
        else:
            _add_transformer(names, saved, key, key, model)
    if cutouts := cutouts_of({join(top, key): it for key, it in names.made.items()}):
        source.assemble(wire.encode({join(top, key): it for key, it in cutouts.items()}))
    return names


def _below(shapes: _Shapes, prefix: str) -> _Shapes:
    return {
        key[len(prefix) :].removeprefix("."): shape
        for key, shape in shapes.items()
        if not prefix or is_under(key, prefix)
    }


def _live_keys(model: Any) -> dict[str, Any]:
    to_key = Names(model).to_key
    return {to_key(name): it for name, it in model.state_dict().items()}


def _add_transformer(names: DiskNames, saved: _Shapes, old: str, new: str, model: Any) -> None:
    """`old` is the model's saved key, and `new` its live one."""
    live, own = _live_keys(model), _below(saved, old)
    loading = sys.modules.get("transformers.core_model_loading")
    ignored = [*_COMPUTED, *pretrained_models.unloaded_patterns(model)]
    convert, prefix = _converter_of(model), f"{model.base_model_prefix}."
    jobs: dict[str, Any] = {}  # The library's converters, by the first tensor that each makes.
    for key in sorted(own, key=getattr(loading, "dot_natural_key", None)):
        name, converter, pattern = convert(key)
        guesses = (name, name.removeprefix(prefix), prefix + name)
        under_adapters = (".base_layer.".join(it.rsplit(".", 1)) for it in guesses)
        found = next((it for it in (*guesses, *under_adapters) if it in live), None)
        if key in live and (found is None or (not converter and found in own)):
            found, converter = key, None
        if found is None or (found != key and found in own and not converter):
            if any(re.search(it, name) for it in ignored):
                names.exclude.append(join(old, key))
        elif converter:
            job = jobs[found] = jobs.get(found) or copy.deepcopy(converter)
            job.add_tensor(found, key, pattern, Traced.original(join(old, key), own[key]))
        elif join(old, key) != join(new, found):
            names.rename[join(old, key)] = join(new, found)
    for first, job in jobs.items():
        _add_converted(names, job, first, (old, new), model)
    names.exclude += [join(new, name) for name in _never_written(model, live) - own.keys()]


def _never_written(model: Any, live: dict[str, Any]) -> set[str]:
    """What the library computes, and ties that a module's own loading hides from a restore."""
    ties = (
        getattr(model, "all_tied_weights_keys", {})
        if any(map(loads_itself, model.modules()))
        else {}
    )
    tensors = model.state_dict(keep_vars=True) if ties else {}
    twins = (name for name, other in ties.items() if tensors.get(name) is tensors.get(other))
    return live.keys() & {*twins, *pretrained_models.unsaved_keys(model)}


def _add_converted(
    names: DiskNames, job: Any, first: str, keys: tuple[str, str], model: Any
) -> None:
    old, new = keys
    parts = [join(old, key) for key in sorted(job.layer_targets[first])]
    if any(is_under(key, it) for it in names.left_alone for key in (join(new, first), *parts)):
        names.exclude += parts
        return
    try:
        results = job.convert(first, model=model, config=model.config)
    except Exception as error:  # noqa: BLE001 - The library's code meets a stand-in.
        raise MismatchError(
            f"cannot make {first!r} of {parts[0]!r} as transformers does, with {job.operations}: "
            f"{error}. Load the model with from_pretrained(). What torchcairn then saves of it "
            "restores as it is"
        ) from None
    for name, result in results.items():
        names.made[join(old, name)] = result[0] if isinstance(result, list) else result
        if old != new:
            names.rename[join(old, name)] = join(new, name)


def _converter_of(model: Any) -> Any:
    """Gives a saved key's name in the model. If the tensor changes on the way, it also gives the
    converter for that, and the pattern by which that takes the key.
    """
    loading = sys.modules.get("transformers.core_model_loading")
    mapping = sys.modules.get("transformers.conversion_mapping")
    if loading is None or mapping is None:  # Before version 5.
        return lambda key: (pretrained_models.renamed_before_version_5(model, key), None, None)
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in rules if isinstance(it, loading.WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}

    def convert(key: str) -> tuple[str, Any, str | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters)
        return name, by_pattern.get(pattern), pattern

    return convert


def _add_old_attention(names: DiskNames, saved: _Shapes, key: str, model: Any) -> None:
    live = _live_keys(model)
    for name in saved.keys() - live.keys():
        new = ".".join(_OLD_ATTENTION.get(it, it) for it in name.split("."))
        if new in live:
            names.rename[join(key, name)] = join(key, new)


def _adapter_to_fill(model: Any, saved: _Shapes) -> str | None:
    if _is_a(model, "peft", "PeftModel"):
        return str(model.active_adapters[0])
    has_one = getattr(model, "peft_config", None) and _below(saved, _WRAPPED)
    return str(model.active_adapters()[0]) if has_one else None


def _check_scaling(source: classes.Source, live: Any) -> None:
    """The same weights make another adapter under another scale."""
    try:
        saved = json.loads(wire.decode(run(source.read_asset, name="adapter_config.json")[0]))
    except NotFoundError:
        return
    for name in saved.keys() & {"lora_alpha", "alpha_pattern", "use_rslora"}:
        if (saved[name] or None) != (getattr(live, name, None) or None):
            raise MismatchError(
                f"the adapter was saved with {name}={saved[name]!r}, but the live one has "
                f"{getattr(live, name, None)!r}. Make it with PeftConfig.from_pretrained(), or "
                "pass the file of its weights to take them as they are"
            )


def _add_adapter(names: DiskNames, saved: _Shapes, key: str, model: Any, adapter: str) -> None:
    """An adapter's file has nothing of the base model, which is therefore not missing."""
    live = model.state_dict()
    if not saved or live.keys() >= set(saved):
        return
    on_disk = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(live), adapter, save_embedding_layers=False
    )
    by_identity = {id(tensor): name for name, tensor in live.items()}
    places = {name: by_identity[id(it)] for name, it in on_disk.items() if id(it) in by_identity}
    if "prompt_embeddings" in on_disk:
        places["prompt_embeddings"] = f"prompt_encoder.{adapter}.embedding.weight"
    if not _is_a(model, "peft", "PeftModel"):
        places = {join(_WRAPPED, old): new for old, new in places.items()}
    names.rename.update({join(key, old): join(key, new) for old, new in places.items()})
    wanted = {*places.values(), *saved}
    names.exclude += [join(key, name) for name in live if name not in wanted]


def _add_sentence_model(names: DiskNames, saved: _Shapes, key: str, model: Any) -> None:
    if set(_below(saved, key)) <= _live_keys(model).keys():
        return
    folders = {old: new for old, new in _numbered_modules(model).items() if _below(saved, old)}
    names.rename.update(folders)
    for path, inner in model.named_modules():
        if _is_a(inner, "transformers", "PreTrainedModel"):
            _add_transformer(names, saved, "model" if folders else key, join(key, path), inner)
            return
