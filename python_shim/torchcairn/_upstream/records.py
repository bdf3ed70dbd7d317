"""The private parts of the libraries for configurations and records."""

from typing import Any

# Attributes of transformers' TrainingArguments that describe the process.
DEVICE_ARGUMENTS = ("_n_gpu", "_setup_devices")


def is_frozen_by_attrs(record: Any) -> bool:
    return type(record).__setattr__.__name__ == "_frozen_setattrs"


def omegaconf_node(config: Any, name: Any) -> Any:
    """The object that holds an entry and its flags. No interpolation is followed."""
    return config._get_node(name)
