"""What saves cost, and a manager that goes by it. Of a stall, only its least is known."""

import itertools
import threading
import time

import pytest
import torch

import torchcairn as tc
from helpers import data_files
from ranks import run_ranks

STALL = 0.02


class Slow:
    """It takes that long to give its state."""

    def __init__(self, seconds=STALL):
        self.seconds = seconds

    def state_dict(self):
        time.sleep(self.seconds)
        return {"count": 1}

    def load_state_dict(self, _):
        pass


def size_of(step):
    return sum(file.stat().st_size for file in data_files(step))


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}])
def test_each_commit_is_announced_once_on_the_callers_thread(tmp_path, options):
    heard = []

    def hear(cost):
        heard.append(cost)
        assert threading.current_thread() is threading.main_thread()
        assert cost.step in manager.steps()

    state = {"w": torch.ones(999), "slow": Slow()}
    with tc.Manager(tmp_path, state, every_steps=2, on_commit=hear, **options) as manager:
        assert manager.last_commit is None
        for step in range(1, 8):
            manager.save(step)
    assert [it.step for it in heard] == [2, 4, 6, 7]
    assert manager.last_commit == heard[-1]
    for cost in heard:
        assert min(cost.stall_seconds, cost.durable_seconds) >= STALL
        assert (cost.bytes_written, cost.bytes_shared) == (size_of(tmp_path / str(cost.step)), 0)


def test_a_failed_save_is_not_announced(tmp_path):
    heard = []
    manager = tc.Manager(tmp_path, {"w": torch.ones(3)}, on_commit=heard.append)
    manager.save(1)
    with pytest.raises(tc.InvalidArgumentError):
        manager.save(2, metadata=object())
    manager.close()
    assert [it.step for it in heard] == [1]


def test_a_callback_that_raises_still_hears_of_later_steps(tmp_path):
    heard = []

    def hear(cost):
        heard.append(cost.step)
        if cost.step == 1:
            raise ZeroDivisionError

    manager = tc.Manager(tmp_path, {"w": torch.ones(3)}, on_commit=hear, background=False)
    with pytest.raises(ZeroDivisionError):
        manager.save(1)
    manager.save(2)
    manager.close()
    assert heard == manager.steps() == [1, 2]


def share_and_write(rank, folder, has_nodes):
    nodes = {"node_directory": folder / f"node-{rank}"} if has_nodes else {}
    state = {"frozen": torch.nn.Linear(999, 999).requires_grad_(False), "w": torch.zeros(999)}
    state["frozen"].weight.fill_(1), state["frozen"].bias.fill_(1)
    with tc.Manager(folder / "run", state, reuse=True, **nodes) as manager:
        for step in manager.epochs(3):
            state["w"] += step
    return manager.last_commit


@pytest.mark.parametrize("has_nodes", [False, True])
def test_all_ranks_hear_of_all_bytes(tmp_path, has_nodes):
    for cost in run_ranks(2, share_and_write, tmp_path, has_nodes):
        assert cost.step == 2
        assert cost.bytes_written < 20_000 < 999 * 999 * 4 < cost.bytes_shared
        assert cost.bytes_written + cost.bytes_shared == size_of(tmp_path / "run/2")


def train_by_overhead(rank, folder, options):
    """Returns the steps that were due, each with the times before and after its call."""
    saves, state = [], {"w": torch.ones(9), "slow": Slow(STALL * rank)}
    with tc.Manager(folder, state, overhead=0.2, **options) as manager:
        for step in itertools.count(1):
            time.sleep(0.002)
            before = time.monotonic()
            if manager.save(step):
                saves.append((step, before, time.monotonic()))
            if len(saves) == 4:
                return saves


@pytest.mark.parametrize("options", [{}, {"save_on_sigterm": True}, {"background": False}])
def test_the_ranks_save_together_and_the_slowest_sets_the_pace(tmp_path, options):
    first, second = run_ranks(2, train_by_overhead, tmp_path, options)
    assert [it[0] for it in first] == [it[0] for it in second]
    for (_, began, _), (_, _, ended) in itertools.pairwise(first):
        assert ended - began >= STALL / 0.2


def test_a_scripted_manager_takes_it_too(tmp_path):
    manager = torch.classes.torchcairn.Manager(str(tmp_path), overhead=0.01)
    state = {"w": torch.ones(999)}
    step = next(it for it in itertools.count(1) if manager.save(it, state))
    manager.wait()
    assert manager.last_commit()[::3] == (step, size_of(tmp_path / str(step)))


@pytest.mark.parametrize("overhead", [0, 1, 5, -0.1, float("nan"), "1%"])
def test_it_is_a_share(tmp_path, overhead):
    with pytest.raises(tc.InvalidArgumentError, match="overhead"):
        tc.Manager(tmp_path, {}, overhead=overhead)


def test_a_recovery_checkpoint_does_not_pass_for_its_step(tmp_path):
    heard = []
    with tc.Manager(tmp_path, {"w": torch.ones(3)}, on_commit=heard.append) as manager:
        manager.save(1)
        manager.save_recovery(2, 3)
        manager.save(2)
    assert [(it.step, it.is_recovery) for it in heard] == [(1, False), (1, True), (2, False)]
