"""The self-resuming loop, which covers Paddle's train_epoch_range."""

import contextlib
import itertools
import os
import signal
import time

import pytest
from torch import tensor

import torchcairn as tc
from helpers import flip_data_bit


class CrashError(Exception):
    pass


def run_epochs(directory, count, crash_in=None, **options):
    state = {"sum": tensor(0)}
    done = []
    with contextlib.suppress(CrashError), tc.Manager(directory, state, **options) as manager:
        for epoch in manager.epochs(count):
            state["sum"] += epoch
            if epoch == crash_in:
                raise CrashError
            manager.report({"loss": -epoch})
            done.append(epoch)
    return done, state["sum"].item()


def test_it_continues_after_the_last_finished_epoch(path):
    assert run_epochs(path, 5, crash_in=3) == ([0, 1, 2], 6)
    assert run_epochs(path, 5) == ([3, 4], 10)
    assert run_epochs(path, 5) == ([], 10), "a finished job repeats nothing"
    assert run_epochs(path, 6) == ([5], 15), "the caller's count is the one that holds"
    assert tc.inspect(path / "4").metrics == {"loss": -4}
    assert run_epochs(path, None, crash_in=8, keep_last=1) == ([6, 7], 36)
    assert os.listdir(path) == ["7"]  # noqa: PTH208


def test_a_damaged_newest_epoch_is_run_again(path):
    run_epochs(path, 3)
    flip_data_bit(path / "2")
    assert run_epochs(path, 3) == ([2], 3)


def test_an_epoch_that_is_left_by_break_is_not_finished(path):
    manager = tc.Manager(path, {})
    for epoch in manager.epochs(5):
        if epoch == 2:
            break
    assert list(manager.epochs(4)) == [2, 3]


def test_the_last_epoch_is_saved_whatever_the_interval(path):
    run_epochs(path, 4, every_seconds=1e9)
    assert tc.Manager(path, {}).steps() == [3]


def test_the_interval_runs_from_the_last_save(path):
    manager = tc.Manager(path, {}, every_seconds=0.05)
    for step in range(100):  # Each is shorter than the interval, and together they are far longer.
        time.sleep(0.005)
        if manager.save(step):
            return
    pytest.fail("no save came due")


def test_a_run_that_was_saved_step_by_step_goes_on(path):
    with tc.Manager(path, {"sum": tensor(1)}) as manager:
        manager.save(1)
    assert run_epochs(path, 4) == ([2, 3], 6)


def nested_job(directory, crash_at):
    """Two phases; the second has folds whose set-up resets the model. Returns the rounds it ran."""
    state = {"model": 0, "results": []}
    ran = []

    def work(*label):
        if len(ran) == crash_at:
            raise CrashError
        ran.append(label)
        state["model"] += 1

    with contextlib.suppress(CrashError), tc.Manager(directory, state, keep_last=1) as manager:
        for epoch in manager.epochs(9, name="warm-up"):
            work("warm-up", epoch)
            if epoch == 1:
                break
        for fold in manager.epochs(2, name="fold"):
            state["model"] = 100 * fold
            for epoch in manager.epochs(3):
                work(fold, epoch)
            state["results"].append(state["model"])
            work(fold, "end")
    return ran, state


@pytest.mark.parametrize("crash_at", range(3, 11))
def test_loops_nest_and_follow_each_other_under_their_names(tmp_path, crash_at):
    expected, final = nested_job(tmp_path / "whole", None)
    assert final["results"] == [3, 103]
    first, _ = nested_job(tmp_path / "run", crash_at)
    second, state = nested_job(tmp_path / "run", None)
    assert (first + second, state) == (expected, final)


def test_mistakes_in_a_loop_are_named(path):
    manager = tc.Manager(path, {})
    for _ in manager.epochs(2):
        with pytest.raises(tc.InvalidArgumentError, match="name of its own"):
            next(manager.epochs(2))
        with pytest.raises(tc.InvalidArgumentError, match="report"):
            manager.save(7)


def batches_job(directory, signal_at=None):
    seen = []
    with tc.Manager(directory, {"seen": seen}, save_on_sigterm=True) as manager:
        for epoch in manager.epochs(2):
            for batch in range(manager.recovery[1] + 1 if manager.recovery else 0, 3):
                seen.append((epoch, batch))
                if (epoch, batch) == signal_at:
                    signal.raise_signal(signal.SIGTERM)
                manager.save_recovery(epoch, batch, force=False)
                if manager.should_stop:
                    break
    return seen


@pytest.mark.parametrize("signal_at", [(0, 0), (0, 2), (1, 1)])
def test_sigterm_inside_an_epoch_saves_and_stops(path, signal_at):
    assert batches_job(path, signal_at)[-1] == signal_at
    assert batches_job(path) == list(itertools.product(range(2), range(3)))


def test_sigterm_saves_the_next_step_and_then_runs_the_old_handler(path):
    caught = []
    previous = signal.signal(signal.SIGTERM, lambda *_: caught.append(manager.steps()))
    try:
        with tc.Manager(path, {}, every_steps=100, save_on_sigterm=True) as manager:
            assert (manager.save(1), manager.should_stop) == (False, False)
            signal.raise_signal(signal.SIGTERM)
            assert caught == []
            assert (manager.save(2), manager.should_stop, caught) == (True, True, [[2]])
        signal.raise_signal(signal.SIGTERM)
        assert caught == [[2], [2]]
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_scheduler_switches_it_on_through_the_environment(tmp_path, monkeypatch):
    with pytest.raises(tc.InvalidArgumentError, match=r"TORCHCAIRN_ROOT.*optional=True"):
        run_epochs(None, 2)
    assert [run_epochs(None, 2, optional=True) for _ in range(2)] == [([0, 1], 1)] * 2
    monkeypatch.setenv("TORCHCAIRN_ROOT", str(tmp_path))
    monkeypatch.setenv("TORCHCAIRN_JOB_ID", "job7")
    monkeypatch.setenv("TORCHCAIRN_INTERVAL", "1e9")
    assert [run_epochs(None, 2)[0] for _ in range(2)] == [[0, 1], []]
    assert tc.Manager(tmp_path / "job7", {}).steps() == [1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ROOT", ""),
        ("ROOT", None),
        ("JOB_ID", None),
        ("JOB_ID", "../up"),
        ("INTERVAL", "15m"),
        ("INTERVAL", "-1"),
        ("INTERVAL", "nan"),
    ],
)
def test_bad_variables_are_named(tmp_path, monkeypatch, name, value):
    for variable, setting in {"ROOT": str(tmp_path), "JOB_ID": "job", name: value}.items():
        if setting is not None:
            monkeypatch.setenv(f"TORCHCAIRN_{variable}", setting)
    with pytest.raises(tc.InvalidArgumentError, match=f"TORCHCAIRN_{name}"):
        tc.Manager(None, {})


def test_a_rollback_inside_the_loop_repeats_the_epochs_after_it(path):
    ran = []
    with tc.Manager(path, {}) as manager:
        for epoch in manager.epochs(4):
            ran.append(epoch)
            if ran == [0, 1, 2, 3]:
                manager.restore(1)
    assert (ran, manager.steps()) == ([0, 1, 2, 3, 2, 3], [0, 1, 2, 3])


def test_a_save_outside_the_loops_keeps_their_progress(path):
    def job(stop_at=None):
        ran = []
        with tc.Manager(path, {}) as manager:
            for name in ("first", "second"):
                for epoch in manager.epochs(3, name=name):
                    if (name, epoch) == stop_at:
                        break
                    ran.append((name, epoch))
                manager.wait()
                manager.save(manager.latest_step() + 1)
        return ran

    assert job(("second", 1))[-1] == ("second", 0)
    assert job() == [("second", 1), ("second", 2)]
    assert job() == []


def test_each_fold_can_go_back_to_one_of_its_own_epochs(path):
    folds = []
    with tc.Manager(path, {}) as manager:
        for fold in itertools.islice(manager.epochs(2, name="fold"), 5):
            folds.append(fold)
            list(manager.epochs(3))
            manager.wait()
            manager.restore(manager.latest_step() - 1)
    assert folds == [0, 1]


def test_metrics_of_an_unfinished_epoch_are_dropped_and_a_misnamed_one_is_logged(path, caplog):
    with tc.Manager(path, {}, metric="loss") as manager:
        for _ in manager.epochs(1, name="first"):
            manager.report({"loss": 0})
            break
        for _ in manager.epochs(1, name="second"):
            manager.report({"val/loss": 1})
    assert manager.best_step() is None
    assert "has metrics, but not 'loss'" in caplog.text


def test_the_loop_does_not_resume_with_the_options_of_a_failed_restore(path):
    assert list(tc.Manager(path, {}).epochs(2)) == [0, 1]
    manager = tc.Manager(path, {})
    with pytest.raises(tc.InvalidArgumentError):
        manager.restore(device="abacus")
    assert list(manager.epochs(3)) == [2]
