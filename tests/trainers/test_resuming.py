"""What holds for every library alike. tests/python/integrations has more of DCP."""

from dataclasses import replace

import pytest

import jobs
import torchcairn as tc
from command import report
from jobs import Job, launch

# The job, the folder of its checkpoints, and the name of its last.
LIBRARIES = {
    "transformers": (jobs.with_transformers, ".", "checkpoint-6"),
    "accelerate": (jobs.with_accelerate, "checkpoints", "checkpoint_2"),
    "lightning": (jobs.with_lightning, ".", "epoch=2-step=6.ckpt"),
    "dcp": (jobs.with_dcp, ".", "step-6"),
}
SET_UPS = {"alone": (1, False), "ddp": (2, False), "fsdp2": (2, True)}
# The oldest releases do not resume these themselves: they lose the optimizer's slots under FSDP2,
# and refuse the device "cpu:0" under DDP.
NOT_BY_THE_OLDEST = {("transformers", "ddp"), ("transformers", "fsdp2"), ("accelerate", "fsdp2")}


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_run_that_the_library_began_goes_on_exactly_through_two_resumes(
    tmp_path, library, set_up
):
    (function, folder, last), (ranks, sharded) = LIBRARIES[library], SET_UPS[set_up]
    unbroken = launch(ranks, function, Job(tmp_path / "a", sharded=sharded))
    job = Job(tmp_path / "b", sharded=sharded)
    stock = not (jobs.IS_OLDEST and (library, set_up) in NOT_BY_THE_OLDEST)
    launch(ranks, function, replace(job, stop_at=2, stock=stock))
    launch(ranks, function, replace(job, stop_at=4, resume=True))
    assert launch(ranks, function, replace(job, resume=True)) == unbroken

    checkpoint = job.directory / folder / last
    tc.verify(checkpoint)
    assert tc.inspect(checkpoint).world_size == (
        1 if library == "lightning" and not sharded else ranks
    )
    assert report("ls", checkpoint.parent)["latest"] == str(checkpoint)
    if ranks > 1:  # There is nothing left to train, so the result is what was restored.
        assert launch(1, function, replace(job, resume=True, sharded=False)) == unbroken
