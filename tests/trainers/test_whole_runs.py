"""Nodes, buckets, signals and conversions, in each library alike."""

import os
import shutil
import signal
import time
import uuid
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import jobs
import object_store
import torchcairn as tc
from abilities import REMOTE_DRIVER
from command import run
from jobs import Job, launch
from ranks import bytes_read, run_ranks

# The job, and the checkpoint that it makes at a step.
LIBRARIES = {
    "transformers": (jobs.with_transformers, lambda step: f"checkpoint-{step}"),
    "accelerate": (jobs.with_accelerate, lambda step: f"checkpoints/checkpoint_{step // 2 - 1}"),
    "lightning": (jobs.with_lightning, lambda step: f"epoch={step // 2 - 1}-step={step}.ckpt"),
}


def at_step(number, act):
    """Counts the optimizer's steps in this process."""
    steps = []
    register_optimizer_step_post_hook(lambda *_: (steps.append(1), len(steps) == number and act()))
    return steps


def on_nodes(job, library, nodes, last_step=None):
    """Each rank is a node. They die once the save before `last_step` is on all."""

    def is_on_both():
        sizes = [it.stat().st_size for it in nodes.glob(f"*/run-*/{newest}.*/manifest.pb")]
        return len(sizes) == 2 and sizes[0] == sizes[1] > 0  # It has its name while it arrives.

    def die():
        while not is_on_both():
            time.sleep(0.01)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    newest = last_step and (last_step // 2 - 1 if library == "accelerate" else last_step - 1)
    steps = at_step(last_step, die)
    options = {"node_directory": nodes / str(jobs.rank()), "copies": 2, "persist_every": 100}
    return LIBRARIES[library][0](replace(job, options=options)), len(steps)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_killed_job_resumes_from_the_newest_step_though_a_node_is_lost(
    tmp_path, library, sharded
):
    function, name_at = LIBRARIES[library]
    job = Job(tmp_path / "a", steps=10, sharded=sharded, relies_on_generators=True)
    unbroken = launch(2, function, job)
    job, nodes = replace(job, directory=tmp_path / "b"), tmp_path / "nodes"
    run_ranks(2, jobs.as_launched, on_nodes, job, library, nodes, 7, dying=range(2))
    assert tc.standing(job.directory / name_at(6)) == "absent"
    shutil.rmtree(nodes / "0")
    assert launch(2, on_nodes, replace(job, resume=True), library, nodes) == (unbroken, 4)
    tc.verify(job.directory / name_at(10))
    assert tc.standing(job.directory / name_at(8)) == "absent"


def until_signalled(job, library):
    at_step(3, lambda: jobs.rank() == jobs.size() - 1 and os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        LIBRARIES[library][0](job)


def counting_steps(job, library):
    steps = at_step(None, int)
    return LIBRARIES[library][0](job), len(steps)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("library", LIBRARIES)
def test_sigterm_on_any_rank_leaves_a_checkpoint_of_the_step_under_way(tmp_path, library, ranks):
    job = Job(tmp_path / "a", relies_on_generators=True)
    unbroken = launch(ranks, LIBRARIES[library][0], job)
    job = replace(job, directory=tmp_path / "b", answers_signals=True)
    launch(ranks, until_signalled, job, library)
    assert launch(ranks, counting_steps, replace(job, resume=True), library) == (unbroken, 3)


def save_and_be_ended(job):
    accelerator = jobs.Accelerator(cpu=True)
    accelerator.checkpoint_options = {"background": True}
    accelerator.prepare(torch.nn.Linear(4000, 4000))
    accelerator.save_state(job.directory)
    os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_lets_accelerate_s_last_save_finish(tmp_path):
    assert run_ranks(1, jobs.as_launched, save_and_be_ended, Job(tmp_path), dying=[0]) == [None]
    tc.verify(tmp_path)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_sharded_step_stops_the_library_alone_until_it_is_converted(tmp_path, library):
    function, name_at = LIBRARIES[library]
    launch(2, function, Job(tmp_path / "a", steps=8, stop_at=4, sharded=True))
    alone = Job(tmp_path / "b", steps=8, resume=True, stock=True)
    step = alone.directory / ("last.ckpt" if library == "lightning" else name_at(4))
    shutil.copytree(tmp_path / "a" / name_at(4), step)
    with pytest.raises(AssertionError, match="Error"):
        launch(1, function, alone)
    ours = launch(1, function, replace(alone, directory=tmp_path / "a", stock=False))
    step.rename(tmp_path / "sharded")
    run("convert", tmp_path / "sharded", step, "--to", "library")
    assert launch(1, function, replace(alone, begins_at=2)) == ours


def reading(job, library):
    """The bytes that a resume reads before its first step, for each byte of the checkpoint."""
    jobs.language_model(job)
    before, after = bytes_read(), []
    at_step(1, lambda: after.append(bytes_read()))
    LIBRARIES[library][0](job)
    return after[0] - before


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_resume_reads_each_byte_once(tmp_path, library):
    function, name_at = LIBRARIES[library]
    job = Job(tmp_path, steps=4, width=512)
    launch(1, function, replace(job, stop_at=2))
    size = tc.inspect(tmp_path / name_at(2)).tensor_bytes
    assert size < launch(1, reading, replace(job, resume=True), library) < 1.3 * size


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if object_store.MINIO is None or REMOTE_DRIVER is None:
        pytest.skip("minio is not on PATH, or the package was built without Arrow")
    with object_store.Server(tmp_path_factory.mktemp("minio")) as running:
        yield running


def on_an_empty_machine(job, library, endpoint, machine):
    for name in [
        it
        for it in os.environ
        if not object_store.is_inherited(it) and it.lower().startswith(("aws", "http", "all_proxy"))
    ]:
        del os.environ[name]
    os.environ.update(object_store.client_settings(endpoint))
    os.chdir(machine)
    result = counting_steps(job, library)
    if job.resume:
        tc.verify(f"{job.directory}/{LIBRARIES[library][1](6)}")
    return result


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_run_in_a_bucket_is_resumed_on_another_machine(tmp_path_factory, server, library):
    if library == "lightning":
        pytest.importorskip("s3fs")  # Its ModelCheckpoint looks at the bucket with that.
    job = Job(tmp_path_factory.mktemp("run"), relies_on_generators=True, save_last=True)
    unbroken = launch(2, LIBRARIES[library][0], job)
    job = replace(job, directory=f"s3://{object_store.BUCKET}/{uuid.uuid4().hex}")
    for life in (replace(job, stop_at=4), replace(job, resume=True)):
        result = launch(
            2,
            on_an_empty_machine,
            life,
            library,
            server.endpoint,
            tmp_path_factory.mktemp("machine"),
        )
    assert result == (unbroken, 2)
