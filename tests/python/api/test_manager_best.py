"""The best N steps and recovery checkpoints, as timm's trainer uses them."""

import math

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import flip_data_bit
from ranks import run_ranks

NAN = math.nan


def run_with(directory, metrics, *, restart, **options):
    manager = None
    for step, metric in enumerate(metrics):
        if restart or manager is None:
            manager = tc.Manager(directory, {}, metric="score", **{"mode": "min"} | options)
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


def test_a_new_run_guesses_no_mode(path):
    for metric in ("accuracy", "glossary_f1", "neg_mean_squared_error"):
        with pytest.raises(tc.InvalidArgumentError, match=f"higher or a lower '{metric}'"):
            tc.Manager(path, {}, keep_best=1, metric=metric)
    assert not path.exists()
    for metric in ("val/Loss", "word_error_rate", "perplexity"):
        with tc.Manager(path, {}, metric=metric, overwrite=True) as manager:
            for step, value in enumerate([2, 1, 3]):
                manager.save(step, {metric: value})
        assert manager.best_step() == 1


def evaluate_between_saves(_rank, folder, nodes):
    rank = dist.get_rank() if dist.is_initialized() else 0
    options = {"node_directory": folder / f"node{rank}", "persist_every": 100} if nodes else {}
    losses = {7: 3, 14: 1, 21: 2, 28: 4}
    with tc.Manager(
        folder / "run", {}, every_steps=10, keep_best=1, metric="loss", **options
    ) as manager:
        saved = [
            step
            for step in range(1, 31)
            if manager.save(step, {"loss": losses[step]} if step in losses and not rank else None)
        ]
    return saved, manager.steps()


@pytest.mark.parametrize("nodes", [False, True])
def test_an_evaluation_that_is_the_best_makes_its_save_due(tmp_path, nodes):
    expected = [7, 10, 14, 20, 30], [14, 30]
    assert evaluate_between_saves(0, tmp_path / "alone", nodes) == expected
    assert run_ranks(2, evaluate_between_saves, tmp_path, nodes) == [expected] * 2


def stop_at_the_best(rank, path):
    state = {"x": torch.zeros(3)}
    with tc.Manager(path, state, keep_best=1, metric="loss") as manager:
        for epoch in manager.epochs(9):
            state["x"].fill_(epoch)
            manager.report(None if rank else {"loss": -epoch})
            if epoch == 4:
                break
        manager.restore(manager.best_step())
    return manager.best_step(), tc.load(manager.path(4))["x"][0].item()


def test_the_best_epoch_outlives_a_break_and_a_restore(tmp_path):
    assert stop_at_the_best(0, tmp_path / "alone") == (4, 4)
    assert run_ranks(2, stop_at_the_best, tmp_path / "ranks") == [(4, 4)] * 2


def test_a_metric_at_every_call_ranks_only_the_saves_that_are_due(path):
    with tc.Manager(path, {}, every_steps=10, keep_best=1, metric="loss") as manager:
        saved = [step for step in range(1, 31) if manager.save(step, {"loss": abs(step - 17)})]
    assert (saved, manager.steps()) == ([10, 20, 30], [20, 30])


@pytest.mark.parametrize("when", [{"every_seconds": 600}, {"every_steps": 1000}])
@pytest.mark.parametrize(("metric", "stride"), [("error", 100), ("val_loss", 1), ("eval/loss", 1)])
def test_the_best_is_kept_if_only_evaluations_are_passed(path, when, metric, stride):
    with tc.Manager(path, {}, keep_best=1, metric=metric, **when) as manager:
        for number in range(1, 10):
            manager.save(number * stride, {metric: abs(number - 2)})
    assert manager.best_step() == 2 * stride


@pytest.mark.parametrize(("metric", "every"), [("loss", 1), ("train_loss", 1), ("train/loss", 3)])
def test_a_training_loss_makes_no_save_due_if_steps_count_tokens(path, metric, every):
    with tc.Manager(path, {}, keep_best=1, metric=metric, every_steps=1000) as manager:
        losses = {100 * it: {metric: -it} if it % every == 0 else None for it in range(1, 21)}
        assert [it for it in losses if manager.save(it, losses[it])] == [1000, 2000]


def test_a_step_whose_update_is_skipped_may_be_replayed(path):
    with tc.Manager(path, {"model": torch.nn.Linear(2, 2)}, metric="loss") as manager:
        manager.save(1, {"loss": 1})
        manager.save(2, {"loss": 9})
        manager.restore(1)
        assert manager.save(2, {"loss": 2})


def test_the_best_weights_do_not_replace_the_last_step_untrained(path):
    model = torch.nn.Linear(2, 2)
    with tc.Manager(path, {"model": model, "rng": tc.RNG()}, metric="loss") as manager:
        for step in range(1, 4):
            torch.nn.init.constant_(model.bias, step)
            manager.save(step, {"loss": step})
        manager.restore(manager.best_step())
        with pytest.raises(tc.InvalidArgumentError, match=r"step 3 would replace.*step 1"):
            manager.save(3, {"test": 0.5})
        assert tc.load_inference(path)["bias"][0] == 3
        manager.save(1, {"test": 0.5})
    assert tc.inspect(manager.path(1)).metrics == {"loss": 1, "test": 0.5}
    assert manager.steps() == [1, 2, 3]


@pytest.mark.parametrize("nodes", [False, True])
def test_metrics_for_the_step_just_saved_count(tmp_path, nodes, caplog):
    options = {"node_directory": tmp_path / "node", "persist_every": 100} if nodes else {}
    with tc.Manager(tmp_path / "run", {}, keep_best=1, metric="loss", **options) as manager:
        for step, loss in enumerate([3, 1, 2, 4], start=1):
            assert manager.save(step, {"rate": 0.5})
            assert not manager.save(step, {"loss": loss})
    assert manager.steps() == [2, 4]
    assert tc.inspect(manager.path(2)).metrics == {"rate": 0.5, "loss": 1}
    tc.verify(manager.path(2))
    assert not caplog.text


def test_a_metric_that_no_step_has_prunes_nothing(path, caplog):
    with tc.Manager(path, {}, keep_best=1, metric="val_loss") as manager:
        for step in range(3):
            manager.save(step, {"loss": step})
    assert manager.steps() == [0, 1, 2]
    assert caplog.text.count("has metrics, but not 'val_loss'") == 1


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


def test_a_run_that_died_before_pruning_is_pruned_by_its_next_save(path):
    run_with(path, [3, 1, 2, 5], restart=False)
    manager = tc.Manager(path, {}, metric="score", keep_best=1)
    assert (manager.restore(), manager.steps()) == (3, [0, 1, 2, 3])
    assert (manager.save(4), manager.steps()) == (True, [1, 4])


def names_in(directory):
    return sorted(entry.name for entry in directory.iterdir())


def test_the_newest_two_recovery_checkpoints_stay_out_of_the_ranking(path):
    options = {"metric": "score", "mode": "min", "keep_best": 1}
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


def test_the_best_epoch_is_saved_although_no_time_has_passed(path):
    with tc.Manager(path, {}, every_seconds=600, keep_best=1, metric="loss") as manager:
        for epoch in manager.epochs(5):
            manager.report({"loss": abs(epoch - 2)})
    assert (manager.steps(), manager.best_step()) == ([2, 4], 2)
