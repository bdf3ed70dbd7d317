"""The best N steps and recovery checkpoints, as timm's trainer uses them."""

import math

import pytest
import torch

import torchcairn as tc
from helpers import flip_data_bit

NAN = math.nan


def run_with(directory, metrics, *, restart, **options):
    manager = None
    for step, metric in enumerate(metrics):
        if restart or manager is None:
            manager = tc.Manager(directory, {}, metric="score", **options)
            manager.restore()
        manager.save(step, {"score": metric, "other": -step})
        manager.wait()
    return manager


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("metrics", "options", "kept", "best"),
    [
        ([3, 1, 2, 5, 4], {"keep_best": 2}, [1, 2, 4], 1),
        ([3, 1, 2, 5, 4], {"keep_best": 2, "mode": "max"}, [3, 4], 3),
        ([1, 1, 1, 1], {"keep_best": 2}, [0, 1, 3], 0),
        ([NAN, 2, NAN, 3, NAN], {"keep_best": 2}, [1, 3, 4], 1),
        ([NAN, 2, NAN, 3, NAN], {"keep_best": 1, "mode": "max"}, [3, 4], 3),
        ([None, 9, None, None, None], {"keep_best": 3}, [1, 3, 4], 1),
        ([None, NAN, None], {"keep_best": 1}, [2], None),
        ([math.inf, -math.inf, 0], {"keep_best": 1}, [1, 2], 1),
        (
            [5, 1, 6, 7, 8, 9, 9],
            {"keep_best": 1, "keep_last": 2, "keep_period": 3},
            [0, 1, 3, 5, 6],
            1,
        ),
    ],
)
def test_ranking(path, *, metrics, options, kept, best, restart):
    manager = run_with(path, metrics, restart=restart, **options)
    assert (manager.steps(), manager.best_step()) == (kept, best)
    assert manager.best_metric() == (None if best is None else metrics[best])


def test_a_run_keeps_its_metric_and_mode_unless_told_otherwise(path):
    with tc.Manager(path, {}, metric="accuracy", mode="max") as manager:
        for step, accuracy in enumerate([0.1, 0.9, 0.2]):
            manager.save(step, {"accuracy": accuracy, "loss": 3 - step})

    def best(**options):
        return tc.Manager(path, {}, read_only=True, **options).best_step()

    assert [best(), best(metric="accuracy"), best(mode="min"), best(metric="loss")] == [1, 1, 0, 2]
    with tc.Manager(path, {}, keep_best=1, metric="accuracy") as manager:
        manager.save(3, {"accuracy": 0.3})
    assert (manager.steps(), best()) == ([1, 3], 1)


def test_keeping_the_best_of_steps_without_metrics_warns_once(path, caplog):
    with tc.Manager(path, {}, every_steps=10, keep_best=1, metric="loss") as manager:
        for step in range(1, 36):
            manager.save(step, {"loss": 1} if step % 7 == 0 else None)
    assert caplog.text.count("pass force=True") == 1


def test_metrics_may_be_tensors_and_nothing_else(path):
    with tc.Manager(path, {}) as manager:
        with pytest.raises(tc.InvalidArgumentError, match="metrics"):
            manager.save(0, {"loss": "low"})
        manager.save(0, {"loss": torch.tensor(0.5, requires_grad=True)}, metadata={"arch": "vit"})
    info = tc.inspect(manager.path(0))
    assert (info.step, info.metrics, info.metadata) == (0, {"loss": 0.5}, {"arch": "vit"})


def test_superseded_steps_are_not_the_best(path):
    manager = run_with(path, [3, 2, 1], restart=False)
    manager.restore(0)
    manager.save(1, {"score": 2.5})
    manager.close()
    assert (manager.best_step(), manager.best_metric(), manager.steps()) == (1, 2.5, [0, 1])


def test_a_run_that_died_before_pruning_is_pruned_on_resume(path):
    run_with(path, [3, 1, 2, 5], restart=False)
    manager = tc.Manager(path, {}, metric="score", keep_best=1)
    assert (manager.restore(), manager.steps()) == (3, [1, 3])


def names_in(directory):
    return sorted(entry.name for entry in directory.iterdir())


def test_the_newest_two_recovery_checkpoints_stay_out_of_the_ranking(path):
    options = {"metric": "score", "keep_best": 1}
    with tc.Manager(path, {}, **options) as manager:
        manager.save(0, {"score": 1})
        assert [manager.save_recovery(1, batch) for batch in (8, 9, 9)] == [True, True, False]
    with tc.Manager(path, {}, **options) as manager:
        assert (manager.restore(), manager.recovery) == (0, (1, 9))
        manager.save_recovery(1, 10)
        assert not manager.save_recovery(1, 11, force=False)
        with pytest.raises(tc.InvalidArgumentError, match="epoch 1, batch 2"):
            manager.save_recovery(1, 2)
    assert names_in(path) == ["0", "recovery-1-10", "recovery-1-9"]
    assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([0], 0, 0)


def test_resume_takes_whichever_is_furthest(path):
    state = {"at": torch.zeros(1)}

    def resume():
        manager = tc.Manager(path, state, background=False)
        return manager, (manager.restore(), manager.recovery, state["at"].item())

    manager, _ = resume()
    for batch in (9, 10):
        state["at"].fill_(batch)
        manager.save_recovery(0, batch)
    assert resume()[1] == (-1, (0, 10), 10)
    flip_data_bit(path / "recovery-0-10")
    manager, where = resume()
    assert where == (-1, (0, 9), 9)
    state["at"].fill_(100)
    manager.save(0)
    assert manager.recovery is None
    assert resume()[1] == (0, None, 100)


def test_an_epoch_whose_metric_is_dropped_warns_once(path, caplog):
    with tc.Manager(path, {}, every_seconds=600, keep_best=1, metric="loss") as manager:
        for epoch in manager.epochs(4):
            manager.report({"loss": epoch})
    assert caplog.text.count("Pass every_steps=1") == 1
