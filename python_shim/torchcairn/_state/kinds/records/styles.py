"""The ways in which classes keep named fields. No library is imported for that."""

import argparse
import copy
import dataclasses
import functools
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._state import known
from torchcairn._upstream.records import DEVICE_ARGUMENTS, is_frozen_by_attrs

NAMESPACES: dict[str, type] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}


def _derives(cls: type, *names: str) -> bool:
    """From a class that is named as its package and its own name."""
    return any(f"{it.__module__.partition('.')[0]}.{it.__name__}" in names for it in cls.__mro__)


def slots_of(cls: type) -> list[str]:
    members = (it for base in cls.__mro__ if "__slots__" in vars(base) for it in vars(base).items())
    return [name for name, it in members if isinstance(it, types.MemberDescriptorType)]


def has_only_attributes(cls: Any) -> bool:
    """Whether an object's __dict__ and slots are all that there is to it."""
    return cls.__new__ is object.__new__ and ("__dict__" in dir(cls) or bool(slots_of(cls)))


def _resolved(cls: type, annotations: list[Any]) -> list[Any]:
    """Adds the classes that string annotations name, from the modules of `cls` and its bases."""
    names = {name for it in annotations if isinstance(it, str) for name in re.findall(r"\w+", it)}
    scopes = (getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in cls.__mro__)
    return annotations + [scope[name] for scope in scopes for name in names & scope.keys()]


class Style:
    is_declared = False  # Whether the class says which fields there are.
    is_plain_data = False  # Whether a namespace can stand in for it, if it has only its fields.

    def takes(self, cls: type) -> bool:
        return True

    def fields(self, record: Any) -> dict[str, Any]:
        return {}

    def extras(self, record: Any) -> dict[str, Any]:
        """The record's attributes other than its fields."""
        fields = self.fields(record)
        attributes = getattr(record, "__dict__", {}).items()
        return {name: it for name, it in attributes if name not in fields and name[:2] != "__"}

    def is_cache(self, record: Any, name: str) -> bool:
        """Whether the record computes the attribute again once it is deleted."""
        return isinstance(getattr(type(record), name, None), functools.cached_property)

    def annotations(self, cls: Any) -> Iterable[Any]:
        return ()

    def is_frozen(self, record: Any) -> bool:
        return False

    def put(self, record: Any, name: str, value: Any) -> None:
        object.__setattr__(record, name, value)

    def new(self, cls: Any) -> Any:
        return object.__new__(cls)

    def template_for_another(self, record: Any) -> Any:
        """A copy without the record's extra data, which a new record must not inherit."""
        template = copy.copy(record)
        for name, extra in self.extras(record).items():
            if values.is_plain(extra) or isinstance(extra, torch.Tensor):
                getattr(template, "__dict__", {}).pop(name, None)
        return template


class _NamedTuples(Style):
    is_plain_data = True

    def takes(self, cls: type) -> bool:
        return issubclass(cls, tuple) and hasattr(cls, "_fields")

    def fields(self, record: Any) -> dict[str, Any]:
        return dict(zip(record._fields, record, strict=True))

    def extras(self, record: Any) -> dict[str, Any]:
        return {}

    def is_frozen(self, record: Any) -> bool:
        return True


class _Namespaces(Style):
    is_plain_data = True

    def takes(self, cls: type) -> bool:
        return issubclass(cls, (*NAMESPACES.values(),))

    def fields(self, record: Any) -> dict[str, Any]:
        return dict(vars(record))


class _Dataclasses(Style):
    is_declared = is_plain_data = True

    def takes(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls)

    def fields(self, record: Any) -> dict[str, Any]:
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}

    def annotations(self, cls: Any) -> Iterable[Any]:
        return _resolved(cls, [field.type for field in dataclasses.fields(cls)])

    def is_frozen(self, record: Any) -> bool:
        return bool(record.__dataclass_params__.frozen)

    def put(self, record: Any, name: str, value: Any) -> None:
        if name in record.__dataclass_fields__ and getattr(record, name, self) is value:
            return  # It may be the class's default, which the object does not hold itself.
        is_settable = name in record.__dataclass_fields__ and not self.is_frozen(record)
        (setattr if is_settable else object.__setattr__)(record, name, value)


class _TrainingArguments(_Dataclasses):
    # These describe the process or are secrets, so they stay as they are.
    _LIVE = frozenset(
        {
            *("local_rank", "distributed_state", "deepspeed_plugin", "hf_deepspeed_config"),
            *(*DEVICE_ARGUMENTS, "hub_token", "push_to_hub_token"),
        }
    )

    def takes(self, cls: type) -> bool:
        return _derives(cls, "transformers.TrainingArguments")

    def fields(self, record: Any) -> dict[str, Any]:
        return {name: it for name, it in super().fields(record).items() if name not in self._LIVE}

    def extras(self, record: Any) -> dict[str, Any]:
        return {name: it for name, it in super().extras(record).items() if name not in self._LIVE}

    def is_cache(self, record: Any, name: str) -> bool:
        return False


class _AttrsClasses(Style):
    is_declared = True

    def takes(self, cls: type) -> bool:
        return hasattr(cls, "__attrs_attrs__")

    def fields(self, record: Any) -> dict[str, Any]:
        return {field.name: getattr(record, field.name) for field in record.__attrs_attrs__}

    def annotations(self, cls: Any) -> Iterable[Any]:
        return _resolved(cls, [field.type for field in cls.__attrs_attrs__])

    def is_frozen(self, record: Any) -> bool:
        return is_frozen_by_attrs(record)


class _PydanticModels(Style):
    """Nothing is validated again, since a validator may change what it is given."""

    is_declared = True
    _FIELDS_SET = "model_fields_set"

    def takes(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get("pydantic.main"), "BaseModel", ()))

    def fields(self, record: Any) -> dict[str, Any]:
        return {name: it for name, it in vars(record).items() if name in type(record).model_fields}

    def extras(self, record: Any) -> dict[str, Any]:
        further = (record.__pydantic_extra__ or {}) | (record.__pydantic_private__ or {})
        return further | {self._FIELDS_SET: record.model_fields_set}

    def annotations(self, cls: Any) -> Iterable[Any]:
        return (field.annotation for field in cls.model_fields.values())

    def is_frozen(self, record: Any) -> bool:
        return bool(record.model_config.get("frozen"))

    def put(self, record: Any, name: str, value: Any) -> None:
        if name == self._FIELDS_SET:
            object.__setattr__(record, "__pydantic_fields_set__", value)
        elif name in type(record).model_fields:
            vars(record)[name] = value
        elif name.startswith("_") and record.__pydantic_private__ is not None:
            record.__pydantic_private__[name] = value
        elif record.__pydantic_extra__ is not None:
            record.__pydantic_extra__[name] = value
        else:
            raise AttributeError(f"a {type(record).__name__} has no place for {name!r}")

    def new(self, cls: Any) -> Any:
        return cls.model_construct()


class _Attributes(Style):
    """Registered classes, and those of transformers' configurations that are no dataclasses."""

    def takes(self, cls: type) -> bool:
        configurations = ("PretrainedConfig", "PreTrainedConfig", "GenerationConfig")
        is_configuration = _derives(cls, *(f"transformers.{it}" for it in configurations))
        return is_configuration or (has_only_attributes(cls) and cls in known.registered.values())

    def extras(self, record: Any) -> dict[str, Any]:
        slots = {it: getattr(record, it) for it in slots_of(type(record)) if hasattr(record, it)}
        return super().extras(record) | slots


NO_RECORD = Style()
BY_ATTRIBUTES = _Attributes()
_STYLES = (
    *(_NamedTuples(), _Namespaces(), _TrainingArguments(), _Dataclasses()),
    *(_PydanticModels(), _AttrsClasses()),
)


@functools.lru_cache(maxsize=1024)
def _own_style(cls: type) -> Style | None:
    return next((style for style in _STYLES if style.takes(cls)), None)


def style_of(cls: type) -> Style:
    return _own_style(cls) or (BY_ATTRIBUTES if BY_ATTRIBUTES.takes(cls) else NO_RECORD)
