"""What the simulated device counts: waits, streams, bytes over the bus, and memory."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from accelerator import FIRST, counting, filled, holds, number, only_simulated, set_number
from ranks import run_ranks

pytestmark = only_simulated
MIB = 2**20


@pytest.fixture(autouse=True)
def _quick_device(_slow_device):
    set_number("delay", 0)


def test_thousands_of_small_tensors_share_their_waits_and_one_stream(tmp_path):
    state = {f"t{i}": torch.empty(100, device=FIRST).fill_(i) for i in range(3000)}
    with tc.Manager(tmp_path, state, background=False, reuse=True) as manager, counting() as cost:
        manager.save(1)
        manager.save(2)
        tc.save_async(tmp_path / "other", state).wait()
        manager.restore()
        loaded = tc.load(manager.path(2), device=FIRST)
    assert loaded["t2999"].tolist() == [2999] * 100
    assert cost["waits"] <= 10
    assert cost["streams"] <= 1
    assert cost["device waits"] == cost["unpinned bytes"] == 0


@pytest.mark.parametrize(
    "save", [tc.save, lambda *it, **options: tc.save_async(*it, **options).wait()]
)
def test_the_device_casts_and_gathers_within_the_budget(path, save):
    state = {"x": torch.zeros(2048, 4096, device=FIRST).T}
    with counting() as cost:
        save(path, state, store_as={"x": torch.bfloat16}, memory_budget=4 * MIB)
        tc.restore(path, state, memory_budget=4 * MIB)
    assert cost["bytes up"] == 16 * MIB
    assert cost["bytes down"] == 16 * MIB + 4  # The largest element tells that all fit.
    assert cost["unpinned bytes"] == 0
    assert 0 < cost["peak device bytes"] <= 4 * MIB


@pytest.mark.parametrize("threads", [1, 3])
def test_a_blocking_save_and_a_restore_pin_half_the_budget_at_most(path, threads):
    state = {"x": torch.zeros(3 * MIB, device=FIRST)}
    for work in (tc.save, tc.restore):
        with counting() as cost:
            work(path, state, memory_budget=8 * MIB, threads=threads)
        assert 0 < cost["pinned requests"] <= 4 * MIB


def pinned_after_each(_rank, path, states):
    pinned = []
    for sizes in states:
        expected = [torch.arange(it, dtype=torch.int32) for it in sizes]
        tc.save_async(path, [it.to(FIRST) for it in expected]).wait()
        assert all(map(torch.equal, tc.load(path), expected))
        pinned.append(number("pinned bytes"))
    return pinned


def test_a_snapshot_pins_what_it_needs_and_adds_to_that_as_it_grows(path):
    states = [[70_001], [1_100_003] * 3, [17 * MIB // 4, 999] * 4, [9_000_001, *[40_003] * 300]]
    (pinned,) = run_ranks(1, pinned_after_each, path, [*states, states[-1]])
    for sizes, amount in zip(states, pinned, strict=False):
        assert 4 * sum(sizes) <= amount <= 4 * sum(sizes) * 1.05
    assert pinned[-1] == pinned[-2]


def pinning_cost(_rank, path, cannot_register):
    set_number("cannot register", cannot_register)
    with counting() as cost:
        tc.save_async(path, filled(1, 32)).wait()
    assert holds(path, 1)
    return cost


def test_the_pages_of_a_snapshot_are_made_before_the_driver_is_locked(path):
    (cost,) = run_ranks(1, pinning_cost, path, 0)
    assert cost["pinned bytes"] >= 32 * MIB
    assert cost["bytes made under the lock"] == cost["unpinned bytes"] == 0


def test_a_driver_that_cannot_pin_existing_pages_makes_its_own(path):
    (cost,) = run_ranks(1, pinning_cost, path, 1)
    assert cost["pinned bytes"] >= 32 * MIB
    assert cost["unpinned bytes"] == 0


def pinned_ahead_and_at_last(_rank, directory):
    model = nn.Linear(1000, 1100, bias=False).to(FIRST)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    with tc.Manager(directory, {"model": model, "opt": optimizer}) as manager:
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        tc._native.calls.run(tc._native.classes.Process.finish_saves)
        ahead = number("pinned bytes")
        manager.save(1)
    return ahead, number("pinned bytes")


def test_a_manager_pins_before_its_first_save(tmp_path):
    ((ahead, at_last),) = run_ranks(1, pinned_ahead_and_at_last, tmp_path)
    assert 3 * 4_400_000 <= ahead <= at_last <= 3 * 4_400_000 * 1.05
