"""A run whose parameters turn to NaN keeps its last finite step."""

import math
import shutil

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import command
import torchcairn as tc
from command import lines
from ranks import run_ranks


def model_of(dtype=torch.float32, size=5):
    parameters = {name: torch.ones(size, dtype=dtype) for name in ("frozen", "weight")}
    model = torch.nn.ParameterDict(parameters | {"mask": torch.full((2,), -math.inf)})
    model["frozen"].requires_grad_(False)
    model.register_buffer("smallest", torch.zeros(1))
    return model


def diverge_at_3(directory, model, value=math.nan, **options):
    with tc.Manager(directory, {"model": model}, keep_last=1, **options) as manager:
        for step in range(1, 6):
            if step == 2:
                model.smallest.fill_(math.inf)
            if step == 3:
                model["weight"].data[-1] = value
            manager.save(step, {"loss": -step})
    return manager


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
@pytest.mark.parametrize("size", [1, 100_003])
def test_one_element_is_found(path, dtype, size, value):
    manager = diverge_at_3(path, model_of(dtype, size), value)
    assert (manager.steps(), manager.last_finite_step()) == ([2, 5], 2)


@pytest.mark.parametrize(
    "options",
    [
        {"background": False},
        {"reuse": True},
        {"store_as": {"model": torch.bfloat16}},
        {"keep_best": 1, "metric": "loss"},
        {"node_directory": "node", "persist_every": 100},
    ],
)
def test_it_works_with_the_other_options(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    manager = diverge_at_3("run", model_of(), **options)
    assert (manager.steps(), manager.last_finite_step()) == ([2, 5], 2)


def test_a_resume_names_the_tensor_and_the_way_back(path):
    diverge_at_3(path, model_of())
    model = model_of()
    with tc.Manager(path, {"model": model}, keep_last=1) as manager:
        with pytest.raises(tc.DivergenceError, match=r"'model\.weight'.*last finite step is 2"):
            manager.restore()
        assert (manager.restore(5), model["weight"].isnan().any()) == (5, True)
        assert (manager.restore(2), model["weight"].isnan().any()) == (2, False)
        manager.save(3)
    assert (manager.steps(), tc.Manager(path, {"model": model}).restore()) == ([3], 3)


def test_the_command_marks_it_and_a_follower_passes_over_it(path):
    diverge_at_3(path, model_of())
    assert ["diverged" in line for line in lines("ls", path)[1:3]] == [False, True]
    with tc.Follower(path, model_of, poll_seconds=None) as follower:
        assert follower.step == 2


@pytest.mark.parametrize("key", ["0.weight", "1.running_var"])
@pytest.mark.parametrize("form", [lambda it: it, lambda it: it.state_dict()])
def test_state_dicts_and_batch_statistics_count(path, key, form):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    with tc.Manager(path, {"model": form(model)}, keep_last=1) as manager:
        manager.save(1)
        model.state_dict()[key].fill_(math.nan)
        manager.save(2)
    assert (manager.steps(), manager.last_finite_step()) == ([1, 2], 1)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_nan_before_the_first_save_counts_unless_it_was_there_at_opening(path, from_the_start):
    model = model_of()
    model["weight"].data.fill_(math.nan if from_the_start else 1)
    with tc.Manager(path, {"model": model}, keep_last=1) as manager:
        model["weight"].data.fill_(math.nan)
        manager.save(10)
        manager.save(20)
    assert manager.last_finite_step() == (20 if from_the_start else None)


def test_the_advice_for_a_recovery_point_works(path):
    model = model_of()
    with tc.Manager(path, {"model": model}) as manager:
        manager.save_recovery(0, 1)
        model["weight"].data.fill_(math.nan)
        manager.save_recovery(0, 2)
        with pytest.raises(tc.DivergenceError, match="delete '") as refusal:
            manager.restore()
        shutil.rmtree(str(refusal.value).split("'")[-2])
        assert (manager.restore(), manager.recovery) == (-1, (0, 1))


def diverge_on_one_rank(rank, path):
    model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    with tc.Manager(path, {"model": model}, keep_last=1) as manager:
        manager.save(1)
        if rank == 1:
            model.bias.detach().to_local()[0] = math.nan
        manager.save(2)
        with pytest.raises(tc.DivergenceError, match=r"'model\.bias'"):
            manager.restore()
    return manager.steps()


def test_one_ranks_shard_counts_for_all(path):
    assert run_ranks(2, diverge_on_one_rank, path) == [[1, 2]] * 2


def test_a_diverged_latest_step_is_used_only_by_its_number(path, tmp_path):
    diverge_at_3(path, model_of())
    for use in (
        tc.load_inference,
        lambda run, **step: tc.restore(run, {"model": model_of()}, **step),
        lambda run, **step: tc.warm_start(run, model_of(), **step),
        lambda run, **step: tc.export(run, tmp_path / "weights.safetensors", **step),
    ):
        with pytest.raises(tc.DivergenceError, match=r"step 5 .* last finite one is 2"):
            use(path)
        use(path, step=5)
    exported = command.run("export", path, tmp_path / "other.safetensors", code=6)
    assert "has diverged" in exported.stderr
    assert not (tmp_path / "other.safetensors").exists()
    assert tc.load(path)["model"]["weight"][-1].isnan()
