"""copy() and trim(), which move and slim whole runs."""

import os
from dataclasses import dataclass

from torchcairn._formats.opening import Steps, step_texts
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, path_argument, run
from torchcairn._native.choices import Select, choosing
from torchcairn._native.progress import io_with_progress


@dataclass(frozen=True)
class CopyReport:
    """What copy() has done. The paths are those in the destination."""

    copied: list[str]
    present: list[str]
    """The checkpoints that were there already."""
    other_files: list[str]
    """What was copied besides, such as logs. No checksum covers these."""
    bytes: int


def copy(
    source: StrPath,
    destination: StrPath,
    *,
    step: Steps | None = None,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> CopyReport:
    """Copies what `destination` lacks of a run, some of its steps, or one checkpoint.

    It verifies each byte that it copies. The copy resumes and ranks as the original does. Steps
    that are named, or copied back from a backup, also replace damaged ones at the destination.
    """
    paths, steps = (path_argument(source), path_argument(destination)), _named(step)
    with io_with_progress("copying", memory_budget, threads) as io:
        *lists, size = wire.decode(run(classes.Conversion.copy, *paths, steps, io))
    copied, present, others = ([*map(os.fsdecode, it)] for it in lists)
    return CopyReport(copied, present, others, size)


def trim(
    path: StrPath,
    *,
    exclude: Select,
    step: Steps | None = None,
    dry_run: bool = False,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> dict[str, int]:
    """Takes keys out of all steps of a run but the latest, or of those named, for good.

    Returns the bytes of tensors that each step has lost, by its path.
    """
    with (
        io_with_progress("trimming", memory_budget, threads) as io,
        choosing(None, exclude) as keys,
    ):
        rows = run(classes.Conversion.trim, path_argument(path), keys, _named(step), dry_run, io)
    return {os.fsdecode(trimmed): size for trimmed, size in wire.decode(rows)}


def _named(step: Steps | None) -> list[str]:
    return [] if step is None else step_texts(step)
