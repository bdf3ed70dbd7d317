"""Callbacks and the hub hear of a step once it has committed."""

import contextlib
import copy
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers

import torchcairn as tc
from torchcairn._upstream import transformers_internals as internals
from torchcairn._upstream.patching import replaced
from torchcairn.integrations._transformers.context import context_of

PUSHING_NAME = "_torchcairn-pushing"  # The hub's uploads skip what starts with an underscore.


def announce_later(trainer: Any, announce: Callable[[], object]) -> None:
    saved = copy.copy(trainer.state)
    saved.log_history = list(saved.log_history)

    def announce_as_of_then() -> None:
        with replaced(trainer, "state", saved):
            announce()

    context_of(trainer).after_commit.append(announce_as_of_then)


@contextlib.contextmanager
def announcing_after_commit(trainer: Any, path_of: Callable[[int], str]) -> Iterator[None]:
    handler = trainer.callback_handler
    announce = handler.on_save

    def announce_if_there() -> None:
        if tc.standing(path_of(trainer.state.global_step)) != "absent":  # Or only on the nodes.
            announce(trainer.args, trainer.state, copy.copy(trainer.control))

    def on_save(args: Any, state: Any, control: Any) -> Any:
        listeners = [it for it in handler.callbacks if _listens(it)]
        if not all(map(_may_hear_late, listeners)):
            trainer.wait_for_checkpoint()
            return announce(args, state, control)
        control.should_save = False
        if listeners:
            announce_later(trainer, announce_if_there)
        if context_of(trainer).saving is None:
            trainer.wait_for_checkpoint()
        return control

    with internals.announcing_saves_by(trainer, on_save):
        yield


def _listens(callback: Any) -> bool:
    return getattr(callback.on_save, "__func__", None) is not transformers.TrainerCallback.on_save


def _may_hear_late(callback: Any) -> bool:
    """A user's on_save may look at the model, steer the training or meet the other ranks."""
    module = getattr(callback.on_save, "__module__", None) or ""
    return bool(getattr(callback, "reads_only_files", module.startswith("transformers.")))


def push(trainer: Any, step: Path) -> None:
    """The hub gets the library's files alone. Ours have new names each time, and would pile up."""
    if not (step.is_dir() and trainer.args.should_save):
        return
    if any(step.glob("*.safetensors")):  # A sharded step has none.
        links, under_way = step.with_name(PUSHING_NAME), getattr(trainer, "push_in_progress", None)
        if under_way is None or under_way.is_done():
            shutil.rmtree(links, ignore_errors=True)
        ours = shutil.ignore_patterns("manifest.pb", "[0-9a-f]" * 20 + "-*")
        step = shutil.copytree(
            step, links / step.name, ignore=ours, copy_function=_link, dirs_exist_ok=True
        )
    internals.push_to_hub(trainer, str(step))


def _link(source: str, destination: str) -> None:
    Path(destination).unlink(missing_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)
