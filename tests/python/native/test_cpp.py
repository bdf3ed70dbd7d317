"""Runs that move between Python and a C++ program."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from abilities import needs_torchscript
from cpp_peer import PEER, run_peer, run_program, run_two_peers
from helpers import LIBRARY, ROOT, assert_same, small_model, train
from ranks import new_store, run_ranks

# Far from the defaults, which the C++ program starts with.
OPTIONS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"lr": 0.02, "betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.002, "alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 1e-3},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.2},
    "LBFGS": {"lr": 0.1, "max_iter": 2, "max_eval": 5, "history_size": 3},
}


def new_state(name, seed=0, **options):
    model = small_model(seed)
    return {
        "model": model,
        "optimizer": getattr(torch.optim, name)(model.parameters(), **options),
        "step": 0,
        "seed": 0,
        "history": {"draws": []},
        "rng": tc.RNG(),
    }


def trained(name, steps, **options):
    state = new_state(name, **{**OPTIONS.get(name, {}), **options})
    train(state["model"], state["optimizer"], range(steps))
    return {**state, "step": steps, "seed": 2**64 - 1, "history": {"draws": [0.5]}}


def restored(name, path):
    state = new_state(name, seed=2)
    tc.restore(path, state)
    return state


def contents(state):
    return {"model": state["model"].state_dict(), "slots": state["optimizer"].state_dict()["state"]}


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exchange")
    for name in OPTIONS:
        tc.save(directory / f"{name}-python", trained(name, 3))
    run_peer("train", directory, *OPTIONS)
    return directory


@pytest.mark.parametrize("name", OPTIONS)
def test_cpp_receives_exactly_what_python_saved(exchange, name):
    sent, received = trained(name, 3), restored(name, exchange / f"{name}-received")

    assert_same(contents(received), contents(sent))
    assert (
        received["optimizer"].state_dict()["param_groups"]
        == (sent["optimizer"].state_dict()["param_groups"])
    )
    assert [received[key] for key in ("step", "seed", "history")] == [3, 2**64 - 1, sent["history"]]


@pytest.mark.parametrize("name", OPTIONS)
def test_python_finishes_what_cpp_continued(exchange, name):
    restored(name, exchange / f"{name}-python")
    next_draw = torch.rand(()).item()
    state = restored(name, exchange / f"{name}-trained")
    saved = tc.load(exchange / f"{name}-trained")

    assert (state["step"], state["history"]) == (5, {"draws": [0.5, next_draw]})
    assert_same(state["model"].state_dict(), saved["model"])
    for key, parameter in state["model"].named_parameters():
        slots = saved["optimizer"]["state"].get(f"model.{key}")
        assert_same(state["optimizer"].state.get(parameter), slots)

    # The two languages order their arithmetic differently, so the steps themselves round apart.
    train(state["model"], state["optimizer"], range(5, 7))
    batch = torch.randn(6, 4)
    torch.testing.assert_close(state["model"](batch), trained(name, 7)["model"](batch))


def test_lbfgs_crosses_over_after_one_iteration(tmp_path):
    """By then its scale is still an integer, and its step length is a tensor."""
    tc.save(tmp_path / "LBFGS-python", trained("LBFGS", 1, max_iter=1))
    run_peer("train", tmp_path, "LBFGS")

    state = restored("LBFGS", tmp_path / "LBFGS-trained")
    expected = trained("LBFGS", 3, max_iter=1)
    torch.testing.assert_close(state["model"].state_dict(), expected["model"].state_dict())


def test_cpp_refuses_an_option_that_it_lacks(tmp_path):
    tc.save(tmp_path / "Adam-python", trained("Adam", 1, maximize=True))
    result = run_peer("train", tmp_path, "Adam", check=False)
    assert "MismatchError" in result.stderr
    assert "optimizer.param_groups.0.maximize" in result.stderr


def test_what_cpp_has_no_field_for_comes_back_and_is_listed(tmp_path):
    def scheduled():
        state = new_state("AdamW")
        schedule = torch.optim.lr_scheduler.OneCycleLR(state["optimizer"], 0.5, total_steps=50)
        return state | {"scheduler": schedule}

    def draws():
        return random.random(), np.random.random()

    sent, received = scheduled(), scheduled()
    for step in range(3):
        train(sent["model"], sent["optimizer"], [step])
        sent["scheduler"].step()
    tc.save(tmp_path / "AdamW-python", sent)
    expected = draws()
    assert run_peer("train", tmp_path, "AdamW").stderr == ""

    tc.restore(tmp_path / "AdamW-received", received)
    assert draws() == expected
    assert received["scheduler"].state_dict() == sent["scheduler"].state_dict()
    before, after = (tc.load(tmp_path / f"AdamW-{it}") for it in ("python", "trained"))
    for name in ("initial_lr", "max_lr", "min_lr", "max_momentum"):
        assert len({it["optimizer"]["param_groups"][0][name] for it in (before, after)}) == 1
    carried = set(tc.inspect(tmp_path / "AdamW-trained").values["_carried.keys"])
    assert carried > {"scheduler", "rng.python", "optimizer.param_groups.0.initial_lr"}
    assert not carried & {"model", "rng.torch", "optimizer.param_groups.0.lr"}


def scheduled_state(steps):
    trunk = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(trunk.parameters(), 1.0, momentum=0.9)
    trunk(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {
        "model": torch.nn.Sequential(trunk, trunk),
        "optimizer": optimizer,
        "steps": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
        "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.25, patience=2),
        "rates": [0.0] * 5000,
        "graph": torch.eye(3).to_sparse_csr(),
    }
    return advanced(state, steps)


def advanced(state, steps):
    for _ in range(steps):
        state["steps"].step()
        state["plateau"].step(1)
        state["rates"].append(state["optimizer"].param_groups[0]["lr"])
    return state


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("before", "within"), [(0, 3), (3, 1), (4, 5)])
def test_a_schedule_goes_on_in_cpp_and_back(tmp_path, before, within):
    tc.save(tmp_path / "python", scheduled_state(before))
    run_peer("schedule", tmp_path / "python", tmp_path / "cpp", within)
    resumed = scheduled_state(0) | {"graph": torch.ones(3, 3).to_sparse_csr()}
    tc.restore(tmp_path / "cpp", resumed)

    assert "rates" in tc.inspect(tmp_path / "cpp").tensors
    assert advanced(resumed, 6)["rates"] == scheduled_state(before + within + 6)["rates"]
    assert_same(resumed["graph"].to_dense(), torch.eye(3))
    with pytest.raises(tc.MismatchError, match=r"C\+\+ scheduler"):
        tc.restore(tmp_path / "cpp-counts", {"steps": resumed["steps"]})


def test_nothing_links_python_and_only_the_public_api_is_exported():
    assert "libpython" not in run_program("ldd", PEER).stdout
    assert "libtorch_python" not in run_program("ldd", PEER).stdout
    symbols = run_program("nm", "-DC", "--defined-only", LIBRARY).stdout
    assert "torchcairn::save(" in symbols
    for internal in ("save_now", "Describer::", "Run::", "Graph::", "proto::"):
        assert f" torchcairn::{internal}" not in symbols


def linear_state(shard=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 5)
    if shard:
        shard(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}


def step_on(state, gradient_of):
    for parameter in state["model"].parameters():
        parameter.grad = gradient_of(parameter.detach())
    state["optimizer"].step()


def whole_tensors(state):
    parameters = list(state["model"].parameters())
    slots = [slot for p in parameters for slot in state["optimizer"].state[p].values()]
    return [getattr(t, "full_tensor", t.detach)().tolist() for t in parameters + slots]


def fully_sharded_state():
    from torch.distributed.fsdp import fully_shard  # noqa: PLC0415

    return linear_state(lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (4,))))


def python_rank(rank, directory, cpp_store):
    state = {**fully_sharded_state(), "cursor": tc.PerRank(rank)}
    step_on(state, torch.clone)
    tc.save(directory / "python", state)

    found = []
    for number, address in enumerate([cpp_store, directory / "store"]):
        run = directory / f"cpp-{number}"
        if rank == 0:
            run_two_peers("reshard", directory / "python", run, address)
        dist.barrier()
        state = {**fully_sharded_state(), "cursor": tc.PerRank(-1, resize="wrap")}
        assert tc.Manager(run, state).restore() == 1
        found.append((whole_tensors(state), state["cursor"].value))
    return found


def test_two_cpp_ranks_take_over_from_four_python_ranks_and_hand_back(tmp_path):
    cpp_store = new_store()
    results = run_ranks(4, python_rank, tmp_path, cpp_store.port)

    expected, written = linear_state(), linear_state()
    step_on(expected, torch.clone)
    step_on(expected, torch.ones_like)
    tc.restore(tmp_path / "cpp-0" / "1", written, select=["model", "optimizer"])
    torch.testing.assert_close(whole_tensors(written), whole_tensors(expected))
    for rank, found in enumerate(results):
        assert found == [(whole_tensors(written), 10 + rank % 2)] * 2
    tensors = tc.inspect(tmp_path / "cpp-1" / "1").tensors
    assert tensors["optimizer.state.model.weight.exp_avg"].layout == "[Shard(1)] on tp=2"


class ShardWriter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        mesh = torch.classes.torchcairn.Mesh(["dp"], [2])
        self.layout = torch.classes.torchcairn.Layout(mesh, ["Shard(0)"])

    def forward(self, path: str, rank: int, group: str):

        rows = torch.ops.torchcairn.load_shard(path, "w", self.layout.to_string(), rank)
        columns = torch.empty(5, 3)
        torch.ops.torchcairn.restore_slices(
            path, ["w"], [columns], [[5, 6]], [[0, 3 * rank]], group=group
        )
        layouts = [self.layout.to_string()]
        torch.ops.torchcairn.save_shards(
            path + "-rows", ["w"], [rows + rank], [[5, 6]], layouts, rank, group
        )
        torch.ops.torchcairn.save_slices(
            path + "-columns", ["w"], [-columns], [[5, 6]], [[0, 3 * rank]], group
        )


@needs_torchscript
def test_a_scripted_model_saves_shards_across_cpp_ranks(tmp_path, path):
    whole = torch.randn(5, 6)
    tc.save(path, {"w": whole})
    torch.jit.save(torch.jit.script(ShardWriter()), tmp_path / "model.pt")

    run_two_peers("call-on-rank", tmp_path / "model.pt", path, tmp_path / "store")

    assert_same(tc.load(f"{path}-rows")["w"], torch.cat([whole[:3], whole[3:] + 1]))
    assert_same(tc.load(f"{path}-columns")["w"], -whole)


@pytest.mark.filterwarnings("ignore")
def test_the_stored_variables_still_restore():
    resumed = scheduled_state(0)
    tc.restore(ROOT / "tests/data/variables/cpp", resumed)
    assert advanced(resumed, 6)["rates"] == scheduled_state(3 + 2 + 6)["rates"]
