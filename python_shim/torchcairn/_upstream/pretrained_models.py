"""What a model of transformers keeps under private names about its weights on disk."""

from collections.abc import Collection, Iterator
from typing import Any


def unsaved_keys(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def unloaded_patterns(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_load_unexpected or ()


def float32_patterns(model: Any) -> Iterator[tuple[str, Collection[str]]]:
    """Pairs of a dtype and the weights that stay float32 in a model of that dtype."""
    yield "float16", getattr(model, "_keep_in_fp32_modules", None) or ()
    for dtype in ("float16", "bfloat16"):
        yield dtype, getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def renamed_before_version_5(model: Any, key: str) -> Any:
    return model._fix_state_dict_key_on_load(key)[0]
