"""The names that transformers, PEFT and sentence-transformers give tensors in their files.

None of them is imported here: a live model of theirs means that its library is loaded.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchcairn._native import classes, wire
from torchcairn._native.calls import logger, run
from torchcairn._native.errors import MismatchError
from torchcairn._state.keys import is_under, join
from torchcairn._state.kinds.configurations import is_configuration
from torchcairn._state.kinds.modules.wrappers import Names

# Buffers that older releases of transformers stored, and that newer ones compute.
_COMPUTED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
# Where a PeftModel has its base. A model that transformers has given an adapter saves as one.
_WRAPPED = "base_model.model"


@dataclass
class DiskNames:
    """Options for a restore."""

    rename: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    transformed: list[str] = field(default_factory=list)  # Saved keys that no renaming can place.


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
        model = thing
        while type(model).__name__ in (
            "DistributedDataParallel",
            "DataParallel",
            "OptimizedModule",
        ):
            model = next(model.children())
        if (
            _is_a(model, "transformers", "PreTrainedModel")
            or _is_a(model, "peft", "PeftModel")
            or _is_sentence_model(model)
        ):
            yield str(key), model


def names_on_disk(source: classes.Source, state: object, *, strict: bool) -> DiskNames:
    """For a checkpoint that a library has written. One of a module as such needs none."""
    names, models = DiskNames(), list(_library_models(state))
    saved = wire.decode(run(source.flat_keys)) if models else []
    for key, model in models if saved else ():
        if _is_sentence_model(model):
            _add_sentence_model(names, saved, key, model)
        elif _is_a(model, "peft", "PeftModel"):
            _add_adapter(names, _below(saved, key), key, model, model.active_adapters[0])
        elif getattr(model, "peft_config", None) and _below(saved, join(key, _WRAPPED)):
            _add_adapter(names, _below(saved, key), key, model, model.active_adapters()[0])
        else:
            _add_transformer(names, saved, key, key, model)
    if names.transformed:
        message = (
            f"transformers stacks, splits or transposes {len(names.transformed)} of the saved "
            f"tensors as it loads them, such as {names.transformed[0]!r}. Load the model with "
            "from_pretrained(). What torchcairn then saves of it restores as it is"
        )
        if strict:
            raise MismatchError(message)
        logger.warning("%s", message)
    return names


def _below(keys: list[str], prefix: str) -> list[str]:
    return [
        it[len(prefix) :].removeprefix(".") for it in keys if not prefix or is_under(it, prefix)
    ]


def _live_keys(model: Any) -> dict[str, Any]:
    to_key = Names(model).to_key
    return {to_key(name): it for name, it in model.state_dict().items()}


def _add_transformer(names: DiskNames, saved: list[str], old: str, new: str, model: Any) -> None:
    """`old` is the model's saved key, and `new` its live one."""
    live, own = _live_keys(model), _below(saved, old)
    present, convert = set(own), _converter_of(model)
    ignored = [*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    for key in own:
        name, is_transformed = (key, False) if key in live else convert(key)
        prefix = f"{model.base_model_prefix}."
        found = next(
            (it for it in (name, name.removeprefix(prefix), prefix + name) if it in live), None
        )
        if found is None or (found != key and found in present):
            if any(re.search(pattern, name) for pattern in ignored):
                names.exclude.append(join(old, key))
        elif is_transformed:
            names.transformed.append(join(old, key))
        elif join(old, key) != join(new, found):
            names.rename[join(old, key)] = join(new, found)


def _converter_of(model: Any) -> Any:
    """Gives a saved key's name in the model, and whether the tensor changes on the way."""
    loading = sys.modules.get("transformers.core_model_loading")
    mapping = sys.modules.get("transformers.conversion_mapping")
    if loading is None or mapping is None:  # Before version 5.
        return lambda key: (model._fix_state_dict_key_on_load(key)[0], False)
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in rules if isinstance(it, loading.WeightConverter)]

    def convert(key: str) -> tuple[str, bool]:
        name, pattern = loading.rename_source_key(key, renamings, converters)
        return name, pattern is not None

    return convert


def _add_adapter(names: DiskNames, saved: list[str], key: str, model: Any, adapter: str) -> None:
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


def _add_sentence_model(names: DiskNames, saved: list[str], key: str, model: Any) -> None:
    if set(_below(saved, key)) <= _live_keys(model).keys():
        return
    folders = {old: new for old, new in _numbered_modules(model).items() if _below(saved, old)}
    names.rename.update(folders)
    for path, inner in model.named_modules():
        if _is_a(inner, "transformers", "PreTrainedModel"):
            _add_transformer(names, saved, "model" if folders else key, join(key, path), inner)
            return
