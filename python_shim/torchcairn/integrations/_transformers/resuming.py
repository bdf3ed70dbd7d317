"""Which step the Trainer resumes from, and how its data goes on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

import torchcairn as tc
from torchcairn._api.library_runs import LibraryRun, Step
from torchcairn._upstream.patching import replaced
from torchcairn.integrations._transformers.context import PREFIX, STATE_NAME, context_of, has_own


def steps_to_try(trainer: Any, run: LibraryRun, wanted: Any) -> Iterator[Step | None]:
    """Each further one is for when the last has turned out damaged. None stands for a fresh start."""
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
    state = start and transformers.TrainerState.load_from_json(Path(start.path, STATE_NAME))
    if run.furthest is not None and (state is None or run.furthest > state.global_step):
        raise tc.AlreadyExistsError(
            f"{run.path_given!r} holds a run that is at step {run.furthest}, and training would "
            "replace it. Pass resume_from_checkpoint=True to continue it, choose another "
            "output_dir, or set checkpoint_options = {'overwrite': True} to delete it"
        )


@contextlib.contextmanager
def resuming_from(trainer: Any, step: Step | None) -> Iterator[None]:
    context = context_of(trainer)
    skip_first_batches = vars(transformers.trainer)["skip_first_batches"]

    def go_on(loader: Any, batches: int) -> Any:
        own = context.loader
        rest = own.rest_after(batches) if own and own.loader is loader else None
        if step is None or rest is None:
            return skip_first_batches(loader, batches)
        # The library would do so only after fetching, which may draw numbers.
        trainer._load_rng_state(step.path)
        context.has_resumed_generators = True
        return rest

    context.step, context.has_resumed_generators = step, False
    try:
        if step and has_own(trainer, "_load_from_checkpoint", "_load_optimizer_and_scheduler"):
            step.fetch()
        with replaced(transformers.trainer, "skip_first_batches", go_on):
            yield
    finally:
        context.step, context.has_resumed_generators = None, False
        if step is not None:
            step.close()
