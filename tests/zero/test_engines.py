"""A live engine of DeepSpeed as state."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from engines import Job, Odd, config_of, join_ranks, new_llama, restore_and_train, train_and_save
from pages import blocks, run_page, run_shell
from ranks import run_ranks

SAVING, GUIDE = ("ours", "theirs"), "docs/guides/deepspeed.md"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
JOBS = {
    **{f"{stage}-{it}": Job(stage, it) for stage in (1, 2, 3) for it in ("fp32", "bf16", "fp16")},
    "2-offload": Job(2, "bf16", OFFLOAD),
    "3-offload": Job(3, "bf16", OFFLOAD | {"offload_param": {"device": "cpu"}}),
    "2-aligned": Job(2, "bf16", {"parameter_alignment": True}),
    "1-wide-gradients": Job(1, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
}


@pytest.mark.parametrize("by_deepspeed", [False, True], ids=["ours", "theirs"])
@pytest.mark.parametrize("name", JOBS)
def test_it_goes_on_exactly_and_restores_on_other_ranks(tmp_path, name, by_deepspeed):
    saved = run_ranks(2, train_and_save, JOBS[name], tmp_path / "step", by_deepspeed)[0]
    assert run_ranks(2, restore_and_train, JOBS[name], tmp_path / "step") == [saved] * 2
    seen, counters, losses = run_ranks(3, restore_and_train, JOBS[name], tmp_path / "step")[2]
    assert (seen, counters) == saved[:2]
    assert losses[0] == saved[2][0]
    assert losses == pytest.approx(saved[2], rel=0.02)


def shuffled(_, path, way):
    """DeepSpeed's own getters ignore the shuffle, so the losses have to tell."""
    job = Job(2, "fp32", {"round_robin_gradients": way != "unshuffled"}).start(way not in SAVING)
    if way in SAVING:
        job.train(range(3))
        job.model.save_checkpoint(path) if way == "theirs" else tc.save(path, job.state)
    else:
        tc.restore(path, job.state)
    return job.train(range(3, 7))


@pytest.mark.parametrize("way", SAVING)
def test_parameters_that_are_dealt_out_in_turns(tmp_path, way):
    losses = run_ranks(2, shuffled, tmp_path / "step", way)
    assert run_ranks(2, shuffled, tmp_path / "step", "shuffled") == losses
    assert run_ranks(2, shuffled, tmp_path / "step", "unshuffled") == losses


def move(_, job, source, destination):
    job.start(1)
    arrived = source and (tc.restore(source, job.state), job.seen())[1]
    job.train(range(2))
    tc.save(destination, job.state)
    return arrived, job.seen()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_llama_moves_through_every_kind_of_sharding(tmp_path, precision):
    source, left = None, None
    for ranks, stage in [(4, 3), (3, 2), (2, "fsdp"), (1, "plain"), (2, 1), (1, "plain")]:
        job, destination = Job(stage, precision, make=new_llama), tmp_path / f"{stage}-{ranks}"
        arrived, trained = run_ranks(ranks, move, job, source, destination)[-1]
        assert arrived == left != trained
        source, left = destination, trained


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_and_tied_parameters_go_to_a_plain_model_and_back(tmp_path, stage):
    seen = run_ranks(2, train_and_save, Job(stage), tmp_path / "zero")[0][0]
    assert tc.inspect(tmp_path / "zero").tensors["model.head.weight"].tied_to
    arrived, left = run_ranks(1, move, Job("plain"), tmp_path / "zero", tmp_path / "plain")[0]
    assert arrived == seen
    assert run_ranks(3, restore_and_train, Job(stage), tmp_path / "plain")[0][0] == left


def manage(rank, stage, folder, options):
    options = (
        options | {"node_directory": folder / f"node-{rank}"} if options.get("copies") else options
    )
    job, seen = Job(stage, "bf16").start(0), {}
    with tc.Manager(folder / "run", job.state, keep_last=3, **options) as manager:
        for step in range(1, 5):
            job.train([step])
            manager.save(step)
            seen[step] = job.seen()
        losses = job.train([5])
        manager.restore(3)
        assert job.seen() == seen[3]
        assert job.train([4, 5])[1:] == losses


@pytest.mark.parametrize("options", [{}, {"overlap": True, "reuse": True}, {"copies": 2}])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_manager_saves_in_the_background_and_rolls_back(tmp_path, stage, options):
    run_ranks(2, manage, stage, tmp_path, options)


def other_states(_, stage, path):
    job = Job(stage, "bf16").start(0)
    job.train(range(3))
    seen = job.seen()
    both = {"optimizer": job.given_optimizer, "model": job.module, "engine": job.model}
    tc.save(path / "both", both)
    tc.save(path / "weights", {"model": job.module})
    job.train([3])
    tc.restore(path / "both", both)
    assert job.seen() == seen
    for optimizer in (job.optimizer, job.given_optimizer):
        with pytest.raises(tc.UnsupportedError, match="without its DeepSpeed engine"):
            tc.save(path / "bare", {"optimizer": optimizer, "model": job.module})
    job.train([3])
    tc.restore(path / "weights", {"model": job.module})
    restored = job.seen()  # It compares the working weights with the masters.
    assert (
        torch.tensor(restored["scale"][0]).bfloat16() == torch.tensor(seen["scale"][0]).bfloat16()
    )


@pytest.mark.parametrize("stage", [1, 3])
def test_the_module_and_the_given_optimizer_stand_for_the_engines(tmp_path, stage):
    run_ranks(2, other_states, stage, tmp_path)


def without_an_optimizer(_, path):
    join_ranks()
    torch.manual_seed(0)
    plain = Odd()
    tc.save(path / "plain", plain)
    engine = deepspeed.initialize(model=Odd(), config=config_of(3))[0]
    tokens = torch.ones(2, 9, dtype=torch.long)
    with torch.no_grad():
        engine(tokens)
        tc.restore(path / "plain", engine)
        tc.save(path / "again", engine)
        assert tc.diff(path / "plain", path / "again").equal
        assert engine(tokens) == plain(tokens)


def with_secondary_copies(rank, path):
    job = Job(3, zero={"zero_hpz_partition_size": 2})
    expected = train_and_save(rank, job, path)[2]
    job.start(1).train([0])
    tc.restore(path, job.state)
    assert job.train(range(6, 10)) == expected


def test_no_stale_copy_of_a_frozen_parameter_stays(tmp_path):
    run_ranks(2, with_secondary_copies, tmp_path / "step")


def follow_the_guide(rank, folder):
    join_ranks()
    run_page(rank, GUIDE, folder)


def test_the_guide(tmp_path):
    run_ranks(2, follow_the_guide, tmp_path)
    run_shell(*blocks(GUIDE, "sh"), tmp_path)
    assert tc.load(tmp_path / "weights")["weight"].equal(
        tc.load(tmp_path / "run")["model"]["weight"].bfloat16()
    )


def test_an_engine_for_inference(tmp_path):
    run_ranks(2, without_an_optimizer, tmp_path)


def refusals(_, path):
    def refused(state, text):
        with pytest.raises(tc.UnsupportedError, match=text):
            tc.save(path, state)

    job = Job(2, "bf16").start(0)
    job.module.mix.weight.data.mul_(2)
    refused(job.state, r"'model.mix.weight': it has been changed .*refresh_fp32_params")
    job.optimizer.refresh_fp32_params()
    tc.save(path, job.state)
    refused({"model": Job(3).start(0).module.state_dict()}, "empty placeholder")
    refused({"gradients": tc.Gradients(job.model)}, "buffers of its own")
    halfway = Job(2, config={"gradient_accumulation_steps": 2}).start(0)
    halfway.train(range(2))
    tc.save(path, halfway.state)
    halfway.train([2])
    refused(halfway.state, "1 batches of 2")
    with pytest.raises(tc.UnsupportedError, match="1 batches of 2"):
        tc.restore(path, halfway.state)
    refused(Job(0).start(0).state, "engine without ZeRO")
    refused(Job(0, "bf16").start(0).state, "FP16_UnfusedOptimizer is not supported")
    layers = deepspeed.pipe.PipelineModule([torch.nn.Linear(2, 2)] * 2, 1)
    optimizer = torch.optim.AdamW(layers.parameters())
    pipeline = deepspeed.initialize(model=layers, optimizer=optimizer, config=config_of(1))[0]
    refused({"model": pipeline}, "DeepSpeed's pipeline is not supported")
    job.model.config["zero_optimization"]["offload_optimizer"] = {"device": "nvme"}
    refused(job.state, "offload to NVMe")
    dist.barrier()


def test_what_is_not_covered_is_refused_by_name(tmp_path):
    run_ranks(2, refusals, tmp_path / "step")


@pytest.mark.parametrize("zero", [{}, OFFLOAD], ids=["fused", "offloaded"])
def test_deepspeeds_own_adam_and_pytorchs_take_each_others_state(tmp_path, zero):
    """DeepSpeed compiles its kernels on the first use."""
    job = Job(2, zero=zero, config={"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}})
    for by_deepspeed in (False, True):
        step = tmp_path / str(by_deepspeed)
        saved = run_ranks(2, train_and_save, job, step, by_deepspeed)[0]
        resumed = run_ranks(2, restore_and_train, job, step)[0]
        assert resumed[:2] == saved[:2]
        assert resumed[2] == pytest.approx(saved[2], rel=1e-6)
        arrived, left = run_ranks(1, move, Job("plain"), step, tmp_path / "plain")[0]
        assert arrived == saved[0]
        assert run_ranks(2, restore_and_train, job, tmp_path / "plain")[0][0] == left
