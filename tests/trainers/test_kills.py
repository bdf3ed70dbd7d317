"""A real model, killed while it is being saved. `./dev test-trainers` runs these."""

import shutil
from dataclasses import replace

import pytest
import transformers

import jobs
import torchcairn as tc
from jobs import Job, launch

MODEL = "distilbert/distilgpt2"
# The job, and the second of its three checkpoints.
LIBRARIES = {
    "transformers": (jobs.with_transformers, "checkpoint-4"),
    "accelerate": (jobs.with_accelerate, "checkpoints/checkpoint_1"),
    "lightning": (jobs.with_lightning, "epoch=1-step=4.ckpt"),
    "dcp": (jobs.with_dcp, "step-4"),
}


@pytest.fixture
def directory(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # Each checkpoint takes a gigabyte.


@pytest.mark.parametrize(
    ("ranks", "sharded"), [(1, False), (2, False), (2, True)], ids=["alone", "ddp", "fsdp2"]
)
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_killed_run_ends_as_an_unbroken_one(directory, library, ranks, sharded):
    function, second = LIBRARIES[library]
    is_file = library == "lightning" and not sharded
    job = Job(directory / "unbroken", pretrained=MODEL, sharded=sharded)
    unbroken = launch(ranks, function, job)
    shutil.rmtree(job.directory)

    job = replace(job, directory=directory / "killed")
    assert launch(ranks, function, replace(job, kill_in=second)) is None
    assert tc.standing(job.directory / second) == ("absent" if is_file else "unfinished")
    assert launch(ranks, function, replace(job, resume=True)) == unbroken


@pytest.mark.parametrize("ranks", [1, 2])
def test_from_pretrained_opens_a_step_with_a_large_embedding(directory, ranks):
    trained = launch(ranks, jobs.with_transformers, Job(directory, steps=2, pretrained=MODEL))
    step = directory / "checkpoint-2"
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        step, output_loading_info=True
    )
    assert not any(loading.values()), loading
    assert model.transformer.wte.weight.nbytes > 150e6
    assert jobs.digest(model) == trained
    assert transformers.AutoTokenizer.from_pretrained(step)("Hello")["input_ids"] == [15496]
    sizes = {it.stat().st_ino: it.stat().st_size for it in step.rglob("*")}
    assert sum(sizes.values()) < 1.02 * tc.inspect(step).tensor_bytes
