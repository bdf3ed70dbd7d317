"""Which step the Trainer resumes from, and how its data goes on."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import has_length

import torchcairn as tc
from torchcairn._api.library_runs import LibraryRun, Step
from torchcairn._upstream import transformers_internals as internals
from torchcairn.integrations._transformers.bulk import load_into_engine
from torchcairn.integrations._transformers.context import (
    PREFIX,
    STATE_NAME,
    context_of,
    has_own,
    seeds_of,
)


def steps_to_try(trainer: Any, run: LibraryRun, wanted: Any) -> Iterator[Step | None]:
    """Each further step is for when the one before was damaged. None is a fresh start."""
    number = run.number_of(wanted) if wanted and wanted is not True else None
    if wanted is True or (number is not None and _stands_for_newest(run, number)):
        if (step := run.choose()) is None:
            raise ValueError(f"{run.path_given!r} holds no finished checkpoint to resume")
        while step is not None:
            yield step
            step = run.choose(before=step.number)
    elif wanted and tc.standing(wanted, marker=STATE_NAME) == "unfinished":
        raise ValueError(f"{wanted!r} is no finished checkpoint. Resume from an earlier one")
    elif number is not None:
        yield run.choose(number)
    else:
        step = Step.at(wanted, local=trainer.args.world_size == 1) if wanted else None
        _check_nothing_is_replaced(run, step)
        yield step


def _stands_for_newest(run: LibraryRun, number: int) -> bool:
    """Scripts pass what get_last_checkpoint() finds, and that goes by names alone."""
    series = tc.Series(run.path_given, PREFIX, marker=STATE_NAME, local=True)
    return any(
        last.number == number and (last.standing == "unfinished" or "node_directory" in run.options)
        for last in series.entries()[-1:]
    )


def _check_nothing_is_replaced(run: LibraryRun, start: Step | None) -> None:
    load_state = transformers.TrainerState.load_from_json
    reached = load_state(Path(start.path, STATE_NAME)).global_step if start else -1
    if run.furthest is not None and run.furthest > reached:
        raise tc.AlreadyExistsError(
            f"{run.path_given!r} holds a run that is at step {run.furthest}, and training would "
            "replace it. Pass resume_from_checkpoint=True to continue it, choose another "
            "output_dir, or set checkpoint_options = {'overwrite': True} to delete it"
        )


def place_in_data(trainer: Any) -> dict[str, int] | None:
    """None if the data is to go on as the library has it, as with a seed that the user changed."""
    step, loader = context_of(trainer).step, context_of(trainer).loader
    place = step.metadata.get("data") if step and loader else None
    is_same_run = (
        step
        and place
        and place["seeds"] == seeds_of(trainer)
        and step.world_size == trainer.args.world_size
    )
    return place if is_same_run and not trainer.args.ignore_data_skip else None


@contextlib.contextmanager
def resuming_from(trainer: Any, step: Step | None) -> Iterator[None]:
    context = context_of(trainer)

    def go_on(skip_first_batches: Any, loader: Any, batches: int) -> Any:
        own = context.loader
        # Without a length, the library takes all passes for one.
        place = None if has_length(loader) else place_in_data(trainer)
        rest = None
        if own and own.loader is loader:
            rest = own.rest_after(place["batches"] if place else batches)
        if step is None or rest is None:
            return skip_first_batches(loader, batches)
        # The library would load the generators only after a fetch, which may draw numbers.
        internals.load_generators(trainer, step.path)
        context.has_resumed_generators = True
        return rest

    context.step, context.has_resumed_generators = step, False
    try:
        if step and has_own(trainer, "_load_from_checkpoint", "_load_optimizer_and_scheduler"):
            step.fetch()
        with internals.resuming_by(go_on, functools.partial(load_into_engine, trainer)):
            yield
    finally:
        context.step, context.has_resumed_generators = None, False
        if step is not None:
            step.close()
