"""What the Trainer and its models keep under private names, and the patches of its functions."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from torchcairn._upstream.patching import replaced, wrap


def output_directory(trainer: Any, trial: Any) -> str:
    directory: str = trainer._get_output_dir(trial)
    return directory


def load_generators(trainer: Any, checkpoint: str) -> None:
    trainer._load_rng_state(checkpoint)


def push_to_hub(trainer: Any, checkpoint: str) -> None:
    trainer._push_from_checkpoint(checkpoint)


def is_tensor_parallel(model: Any) -> bool:
    return bool(getattr(model, "_tp_size", None))


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def gathered_weights(engine: Any, *, only_trained: bool) -> Any:
    """As the Trainer gets them from ZeRO's stage 3. All ranks call it."""
    return engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=only_trained)


def renaming_for(model: Any) -> Callable[[str], str] | None:
    """Before release 5, transformers renames by patterns, of which a restore knows nothing."""
    patterns = getattr(model, "_checkpoint_conversion_mapping", None)
    if not patterns or "transformers.core_model_loading" in sys.modules:
        return None

    def rename(key: str) -> str:
        fitting = (re.sub(old, new, key) for old, new in patterns.items() if re.search(old, key))
        return next(fitting, key)

    return rename


def wrap_own_saving(subclass: type, wrapper: Callable[..., None]) -> None:
    if "_save_checkpoint" in vars(subclass):
        wrap(subclass, "_save_checkpoint", wrapper)


def announcing_saves_by(
    trainer: Any, on_save: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    return replaced(trainer.callback_handler, "on_save", on_save)


@contextlib.contextmanager
def deleting_no_steps(trainer: Any) -> Iterator[None]:
    """The rotation is a method before release 5, and a function since."""
    with contextlib.ExitStack() as patches:
        for owner, name in (
            (transformers.trainer, "rotate_checkpoints"),
            (trainer, "_rotate_checkpoints"),
        ):
            if hasattr(owner, name):
                patches.enter_context(replaced(owner, name, lambda *_, **__: None))
        yield


@contextlib.contextmanager
def resuming_by(
    skip_batches: Callable[..., Any], load_engine: Callable[..., Any]
) -> Iterator[None]:
    """Each gets the Trainer's own function, and then that function's arguments."""
    wrappers = {"skip_first_batches": skip_batches, "deepspeed_load_checkpoint": load_engine}
    with contextlib.ExitStack() as patches:
        for name, wrapper in wrappers.items():
            wrapped = functools.partial(wrapper, vars(transformers.trainer)[name])
            patches.enter_context(replaced(transformers.trainer, name, wrapped))
        yield
