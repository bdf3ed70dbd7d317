"""Slots follow their parameters, and training goes on bit for bit."""

import copy
import inspect

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same, run_python, small_model, train

OPTIMIZERS = [
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
]


class SparseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(9, 2, sparse=True), nn.Embedding(9, 2, sparse=True)

    def forward(self, batch):
        rows = (batch.abs() * 3).long() % 9
        return self.a(rows) * self.b(rows)


def make_state(name, seed):
    torch.manual_seed(seed)
    model = SparseModel() if name == "SparseAdam" else small_model(seed)
    first, *rest = (p for p in model.parameters() if name != "Muon" or p.ndim == 2)
    groups = [{"params": [first], "lr": 0.02 + seed}, {"params": rest}]
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    if name == "LBFGS":
        groups, options = [first, *rest], {"max_iter": 3, "history_size": 4}
    return {"model": model, "opt": getattr(torch.optim, name)(groups, lr=0.01 + seed, **options)}


def state_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def test_every_optimizer_resumes_in_a_new_process(tmp_path):
    assert len(OPTIMIZERS) >= 14
    uninterrupted = {}
    for name in OPTIMIZERS:
        state = uninterrupted[name] = make_state(name, 0)
        train(*state.values(), range(3))
        tc.save(tmp_path / name, state)
        train(*state.values(), range(3, 6))
    run_python(
        """
        import torch, torchcairn as tc
        from helpers import train
        from test_optimizers import OPTIMIZERS, make_state, state_dicts
        torch.set_num_threads(1)
        for name in OPTIMIZERS:
            state = make_state(name, 1)
            state["model"](torch.ones(2, 4)).sum().backward()
            tc.restore(f"{sys.argv[1]}/{name}", state)
            state["model"].zero_grad()
            train(*state.values(), range(3, 6))
            torch.save(state_dicts(state), f"{sys.argv[1]}/{name}.pt")
        """,
        tmp_path,
    )
    for name, state in uninterrupted.items():
        assert_same(torch.load(tmp_path / f"{name}.pt"), state_dicts(state), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rolling_back_a_live_optimizer(path, name):
    state = make_state(name, 0)
    for steps in (range(0), range(2)):
        train(*state.values(), steps)
        expected = copy.deepcopy(state_dicts(state))
        tc.save(path, state)
        assert_same(state_dicts(state), expected, "saving changes nothing")
        train(*state.values(), range(2, 5))
        tc.restore(path, state)
        assert_same(state_dicts(state), expected)


def trained_adam(path, **options):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters(), **options)
    train(model, optimizer, range(3))
    tc.save(path, {"model": model, "opt": optimizer})
    return model, optimizer


def assert_same_slots(optimizer, model, other_optimizer, other_model):
    for parameter, other in zip(model.parameters(), other_model.parameters(), strict=True):
        assert_same(optimizer.state.get(parameter), other_optimizer.state.get(other))


def test_slots_have_their_parameters_keys(path):
    model, optimizer = trained_adam(path)
    assert "opt.state.model.0.weight.exp_avg" in tc.inspect(path).tensors
    fresh = torch.optim.Adam(model.parameters())
    fresh.load_state_dict(tc.load(path)["opt"])
    assert_same_slots(fresh, model, optimizer, model)


def test_live_slots_are_reused(path):
    model, optimizer = trained_adam(path)
    moment = optimizer.state[model[0].weight]["exp_avg"]
    tc.restore(path, {"model": model, "opt": optimizer})
    assert optimizer.state[model[0].weight]["exp_avg"] is moment


def test_another_order_other_names_and_parameters_without_gradients(path):
    saved = small_model()
    saved[1].requires_grad_(False)
    optimizer = torch.optim.Adam(
        [
            {"params": saved[:2].parameters(), "lr": 0.1},
            {"params": saved[3].parameters(), "lr": 0.01},
        ]
    )
    train(saved, optimizer, range(3))
    tc.save(path, {"model": saved, "opt": optimizer})

    model = small_model(1)
    fresh = torch.optim.Adam(
        [{"params": list(part.parameters())[::-1]} for part in (model[3], model[:2])], lr=1.0
    )
    train(model, fresh, [0])
    tc.restore(path, {"opt": fresh, "net": model}, rename={"model": "net"})
    assert [group["lr"] for group in fresh.param_groups] == [0.01, 0.1]
    assert_same_slots(fresh, model, optimizer, saved)
    assert model[1].weight not in fresh.state


def test_parameters_that_nothing_else_reaches_match_by_position(path, tmp_path):
    saved, optimizer = trained_adam(path)
    tc.save(tmp_path / "alone", {"opt": optimizer})
    tc.save(tmp_path / "dict", {"opt": optimizer.state_dict()})
    assert "opt.state.0.exp_avg" in tc.inspect(tmp_path / "alone").tensors
    for source in (path, tmp_path / "alone", tmp_path / "dict"):
        for with_model in (False, True):
            model = small_model(1)
            fresh = torch.optim.Adam(model.parameters())
            tc.restore(source, {"opt": fresh, "model": model if with_model else {}}, select="opt")
            assert_same_slots(fresh, model, optimizer, saved)
    with pytest.raises(tc.MismatchError, match=r"opt\.state\.0\.exp_avg: saved \[8, 4\]"):
        tc.restore(tmp_path / "alone", {"opt": torch.optim.Adam(list(model.parameters())[::-1])})


def test_slots_keep_their_dtype_and_take_the_parameters_strides(path):
    weight = nn.Parameter(torch.ones(2, 3, 4, 5).bfloat16())
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = torch.randn(2, 3, 4, 5)
    optimizer.state["clock"] = 12
    tc.save(path, {"w": weight, "opt": optimizer})

    live = nn.Parameter(weight.detach().to(memory_format=torch.channels_last))
    fresh = torch.optim.SGD([live])
    tc.restore(path, {"w": live, "opt": fresh})
    assert_same(fresh.state[live], optimizer.state[weight])
    assert fresh.state[live]["momentum_buffer"].stride() == live.stride()
    assert fresh.state["clock"] == 12


def test_a_cast_takes_the_moments_along(path):
    trained_adam(path)
    model = small_model().double()
    fresh = torch.optim.Adam(model.parameters())
    assert (
        "opt.state.model.0.bias.exp_avg"
        in tc.restore(path, {"model": model, "opt": fresh}, cast=True).cast
    )
    model(torch.ones(2, 4).double()).sum().backward()
    fresh.step()


def test_implementation_options_keep_their_live_values(path):
    trained_adam(path, foreach=False, amsgrad=True, lr=torch.tensor(0.5))
    model, rate = small_model(), torch.tensor(1.0)
    fresh = torch.optim.Adam(model.parameters(), fused=True, lr=rate)
    tc.restore(path, {"model": model, "opt": fresh})
    (group,) = fresh.param_groups
    assert (group["fused"], group["foreach"], group["amsgrad"], rate.item()) == (
        True,
        None,
        True,
        0.5,
    )
    assert group["lr"] is rate
    train(model, fresh, [3])


@pytest.mark.parametrize(
    ("kind", "option"), [(torch.optim.SGD, "betas"), (torch.optim.AdamW, "decoupled_weight_decay")]
)
def test_another_algorithm_is_a_mismatch(path, kind, option):
    trained_adam(path)
    model = small_model()
    other = kind(model.parameters(), lr=7)
    status = tc.restore(path, {"model": model, "opt": other}, strict=False)
    assert f"opt.param_groups.0.{option}" in status.mismatched
    assert (other.state, other.param_groups[0]["lr"]) == ({}, 7)


def test_parameters_on_one_side_only(path):
    trained_adam(path)
    model = small_model()
    model.extra = nn.Parameter(torch.ones(1))
    fresh = torch.optim.Adam([model.extra, *model[1:].parameters()])
    status = tc.restore(path, {"model": model, "opt": fresh}, strict=False)
    assert status.missing == ["model.extra", "opt.state.model.extra"]
    assert {key.rsplit(".", 2)[0] for key in status.unused} == {"opt.state.model.0"}
    assert len(fresh.state) == 4


def test_groups_that_were_split_differently(path):
    state = make_state("Adam", 0)
    train(*state.values(), [0])
    tc.save(path, state)
    live = {"model": state["model"], "opt": torch.optim.Adam(state["model"].parameters())}
    with pytest.raises(tc.MismatchError, match="saved in the groups 0 and 1"):
        tc.restore(path, live)
    tc.restore(path, live, select="opt.state")
    assert len(live["opt"].state) == 6


def test_lbfgs_needs_its_order(path):
    state = make_state("LBFGS", 0)
    train(*state.values(), [0])
    tc.save(path, state)
    state["opt"] = torch.optim.LBFGS(list(state["model"].parameters())[::-1])
    with pytest.raises(tc.MismatchError, match="saved order"):
        tc.restore(path, state)


def test_restoring_into_an_optimizers_state_dict_is_an_error(path):
    model, optimizer = trained_adam(path)
    with pytest.raises(tc.InvalidArgumentError, match=r"'opt'.*Pass the optimizer itself"):
        tc.restore(path, {"model": model, "opt": optimizer.state_dict()})


def test_an_optimizer_with_hooks_loads_its_own_state(path):
    def make():
        state = make_state("Adam", 0)
        state["opt"].register_state_dict_post_hook(lambda _, saved: {**saved, "note": "hello"})
        state["opt"].register_load_state_dict_pre_hook(lambda _, saved: notes.append(saved["note"]))
        return state

    notes = []
    saved, live = make(), make()
    train(*saved.values(), range(2))
    tc.save(path, saved)
    tc.restore(path, live)
    assert notes == ["hello"]
    assert_same(state_dicts(live), state_dicts(saved))


def test_slots_follow_their_keys_into_an_optimizer_with_hooks(path):
    model, saved = trained_adam(path)
    optimizer = torch.optim.Adam(list(model.parameters())[::-1])
    optimizer.register_state_dict_pre_hook(lambda _: None)
    tc.restore(path, {"model": model, "opt": optimizer})
    for parameter in model.parameters():
        assert_same(optimizer.state[parameter], saved.state[parameter])


def test_parameters_that_share_their_memory_keep_their_own_slots(path):
    def new_state():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight.data = model[0].weight.data
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, live = new_state(), new_state()
    saved["model"](torch.ones(2)).square().sum().backward()
    saved["optimizer"].step()
    tc.save(path, saved)
    tc.restore(path, live)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
