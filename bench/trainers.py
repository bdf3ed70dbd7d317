"""How long training stands still for a checkpoint, in each library with and without torchcairn.

It fine-tunes distilgpt2. A pause lasts from the end of an optimizer step to the next forward pass,
and whatever the next optimizer step waits for before it begins. Run it on an idle machine.
"""

import argparse
import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import jobs
import torchcairn as tc

LIBRARIES: dict[str, Callable[[jobs.Job], object]] = {
    "transformers": jobs.with_transformers,
    "accelerate": jobs.with_accelerate,
    "lightning": jobs.with_lightning,
    "lightning-last": lambda job: jobs.with_lightning(dataclasses.replace(job, save_last=True)),
    "dcp": functools.partial(jobs.with_dcp, blocks_if_stock=True),
    "dcp-async": jobs.with_dcp,
}


def pauses_of(job: jobs.Job, library: str) -> list[float]:
    """For each checkpoint but the last, which training does not outlast."""
    pauses: list[float] = []
    clock: dict[str, float] = {}

    def end_pause(*_: object) -> None:
        if "stepped" in clock:
            pauses.append(time.perf_counter() - clock.pop("stepped"))

    def add_wait_for_snapshot(*_: object) -> None:
        start = time.perf_counter()
        earlier.wait_for_snapshot()  # It waits for those of all saves.
        if pauses:
            pauses[-1] += time.perf_counter() - start

    earlier = tc.save_async(job.directory / "warm-up", {})
    earlier.wait()
    register_module_forward_pre_hook(end_pause)
    register_optimizer_step_pre_hook(add_wait_for_snapshot)
    register_optimizer_step_post_hook(lambda *_: clock.update(stepped=time.perf_counter()))
    LIBRARIES[library](job)
    return pauses[job.every - 1 :: job.every]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"of {', '.join(LIBRARIES)}; all by default")
    parser.add_argument("--checkpoints", type=int, default=4)
    parser.add_argument("--every", type=int, default=5, help="steps, which must outlast a save")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--disk", type=Path, default=Path(__file__).resolve().parents[1] / "build")
    arguments = parser.parse_args()
    if unknown := set(arguments.libraries) - set(LIBRARIES):
        parser.error(f"there is no library {unknown.pop()!r}")

    ways = {"stock": {"stock": True}, "torchcairn": {}, "overlap": {"options": {"overlap": True}}}
    print("Seconds: the median of the later checkpoints, its ratio to stock, and the first one")
    for library in arguments.libraries or LIBRARIES:
        medians = {}
        for way, settings in ways.items():
            if way == "overlap" and library.startswith("dcp"):
                continue
            with tempfile.TemporaryDirectory(dir=arguments.disk) as directory:
                steps = arguments.every * (arguments.checkpoints + 1)
                job = jobs.Job(
                    Path(directory),
                    steps,
                    arguments.every,
                    pretrained="distilbert/distilgpt2",
                    **settings,
                )
                first, *later = jobs.launch(arguments.ranks, pauses_of, job, library)
            medians[way] = statistics.median(later)
            ratio = medians[way] / medians["stock"]
            print(
                f"{library:15} {way:11} {medians[way]:6.3f} {ratio:5.2f}x {first:6.3f}", flush=True
            )


if __name__ == "__main__":
    main()
