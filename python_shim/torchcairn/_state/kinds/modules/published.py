"""Records how transformers would write a model, so that an export can do so without the model.

plugin/graph/published.h reads the record.
"""

import operator
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn import Module

from torchcairn._state.cuts import Traced, cutouts_of
from torchcairn._state.description import Vertex
from torchcairn._state.keys import join
from torchcairn._state.kinds.modules.wrappers import unwrap
from torchcairn._upstream import pretrained_models
from torchcairn._upstream.modules import children_of, version_of

_Record = dict[str, dict[str, Any]]  # By the path of a tensor, or "" for the model.
_DEEPEST_WRAPPER = 2
# Each model's record, after the signature of all that the record depends on.
_known: weakref.WeakKeyDictionary[Module, tuple[Any, _Record]] = weakref.WeakKeyDictionary()


def record_published_forms(vertex: Vertex, module: Module) -> None:
    """Adds to the versions of `vertex`, which has the module's entries."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    for path, model in _models_in(module, base, "", 0) if base else ():
        prefix = f"{path}." if path else ""
        names = [it.removeprefix(prefix) for it in map(str, vertex.names) if it.startswith(prefix)]
        signature, record = _known.get(model, (None, {}))
        if signature != _signature(model, names, record):
            record = _record_of(model, names)
            _known[model] = _signature(model, names, record), record
        vertex.value.update((join(path, name), it) for name, it in record.items() if name)
        vertex.value[path] = {"version": version_of(model), **record[""]}


def _models_in(module: Module, base: type, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    module = unwrap(module)
    if isinstance(module, base):
        yield path, module
    elif depth < _DEEPEST_WRAPPER and not hasattr(module, "peft_config"):
        for name, child in children_of(module).items():
            if child is not None:
                yield from _models_in(child, base, join(path, name), depth + 1)


def _shape_of(model: Module, name: str) -> Sequence[int]:
    try:
        tensor = operator.attrgetter(name)(model)
        return tuple(getattr(tensor, "ds_shape", tensor.shape))
    except AttributeError:
        return ()


def _signature(model: Any, names: list[str], record: _Record) -> Any:
    cut = (name for name, it in record.items() if type(it.get("published")) is list)
    return names, [_shape_of(model, name) for name in cut]


def _record_of(model: Any, names: list[str]) -> _Record:
    record: _Record = {name: {} for name in names}
    for dtype, kept in pretrained_models.float32_patterns(model):
        patterns = "|".join(kept).replace("*", ".*")
        for name in filter(re.compile(patterns).search, names) if patterns else ():
            record[name].setdefault("float32_in", []).append(dtype)
    about = {}
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is not None and not pretrained_models.has_adapter(model):
        about = {"library": "transformers", "class": type(model).__name__.removeprefix("FSDP")}
        try:
            _add_published_names(record, model, loading)
        except Exception as error:  # noqa: BLE001 - It must not fail the save. An export raises it.
            about["obstacle"] = f"the way of transformers cannot be recorded, since {error}"
    return {name: it for name, it in record.items() if it} | {"": about}


def _add_published_names(record: _Record, model: Any, loading: Any) -> None:
    originals = {name: Traced.original(name, _shape_of(model, name)) for name in record}
    for name in originals.keys() & pretrained_models.unsaved_keys(model):
        record[name]["published"] = None
        del originals[name]
    made = {}
    for name, result in loading.revert_weight_conversion(model, originals).items():
        key = result.pieces[0].key if result.pieces else ""
        if result is not originals.get(key):
            made[name] = result
        elif name != key:
            record[key]["published"] = name
    for key, cutouts in cutouts_of(made).items():
        record[key]["published"] = cutouts
    for name in originals.keys() & getattr(model, "all_tied_weights_keys", {}).keys():
        record[name]["is_twin"] = True
