"""Serving a run's newest weights, and restores that are all or nothing."""

import gc
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchcairn as tc
from abilities import needs_torchscript
from helpers import flip_data_bit
from served_models import INPUT, answer_at, compile_package, is_damaged, model_at, write_steps


def answer_of(follower):
    return follower(INPUT).sum().item()


def save_step(run, step, model=None, metrics=None, **options):
    with tc.Manager(run, {"model": model or model_at(step)}, **options) as manager:
        manager.save(step, metrics)


def check_requests_under_load(model, run):
    write_steps(run, [0])
    given, done = set(), threading.Event()

    def ask():
        while not done.wait(0.001):
            with follower.lease() as (served, step), torch.no_grad():
                given.add((step, served(INPUT).sum().item()))

    with (
        tc.Follower(run, model, poll_seconds=0.005, runners=4) as follower,
        ThreadPoolExecutor(4) as pool,
    ):
        asking = [pool.submit(ask) for _ in range(4)]
        try:
            write_steps(
                run,
                range(1, 21),
                lambda step: follower.refresh() if is_damaged(step) else follower.wait(step, 60),
            )
        finally:
            done.set()
        for each in asking:
            each.result()
    assert follower.step == 20
    assert given == {(step, answer_at(step)) for step, _ in given if not is_damaged(step)}
    assert len(given) > 5


def test_requests_see_one_step_each(path, caplog):
    check_requests_under_load(model_at(1000), path)
    assert caplog.text.count("fails its checksum") == 2


@needs_torchscript
def test_a_scripted_model_is_served(path):
    check_requests_under_load(torch.jit.script(model_at(1000)), path)


def test_a_package_is_served(path, tmp_path):
    check_requests_under_load(compile_package(tmp_path / "model.pt2"), path)


def test_a_weight_that_was_compiled_into_the_code_is_refused(path, tmp_path):
    save_step(path, 1)
    package = compile_package(tmp_path / "model.pt2", folds_at_run_time=False)
    with pytest.raises(tc.MismatchError, match=r"4\.bias.*use_runtime_constant_folding"):
        tc.Follower(path, package)


@needs_torchscript
def test_a_weight_that_freezing_has_folded_is_refused(path):
    save_step(path, 1)
    with pytest.raises(tc.MismatchError, match=r"0\.weight"):
        tc.Follower(path, lambda: torch.jit.freeze(torch.jit.script(model_at(0)), ["4"]))


@pytest.mark.parametrize("fault", ["data", "manifest", "shape", "missing", "extra"])
def test_a_bad_step_is_reported_once(path, caplog, fault):
    save_step(path, 1)
    follower = tc.Follower(path, model_at(0), poll_seconds=None)
    model = model_at(2)
    if fault == "shape":
        model[4] = nn.Linear(16, 3)
    elif fault == "missing":
        model[4].bias = None
    elif fault == "extra":
        model.append(nn.Linear(2, 2))
    save_step(path, 2, model)
    if fault == "data":
        flip_data_bit(path / "2")
    elif fault == "manifest":
        os.truncate(path / "2" / "manifest.pb", 50)

    assert [follower.refresh() for _ in range(3)] == [False] * 3
    assert (follower.step, answer_of(follower)) == (1, answer_at(1))
    assert caplog.text.count("step 1 goes on serving") == 1
    assert "partly written" not in caplog.text
    save_step(path, 3)
    assert follower.refresh()
    assert (follower.step, answer_of(follower)) == (3, answer_at(3))


def test_a_copy_whose_data_arrives_late_is_served_then(path, tmp_path):
    save_step(path, 1)
    follower = tc.Follower(path, model_at(0), poll_seconds=0.01)
    tc.save(tmp_path / "other", {"model": model_at(2)})
    (path / "2").mkdir()
    shutil.copy(tmp_path / "other" / "manifest.pb", path / "2")
    assert not follower.refresh()
    shutil.copytree(tmp_path / "other", path / "2", dirs_exist_ok=True)
    assert follower.wait(2, 60)
    assert answer_of(follower) == answer_at(2)


def test_it_follows_the_best_step_and_a_rollback(path):
    ranked = {"metric": "loss"}
    save_step(path, 1, metrics={"loss": 2}, **ranked)
    best, latest = (
        tc.Follower(path, model_at(0), step=it, poll_seconds=None) for it in ("best", "latest")
    )
    for step, loss in ((3, 1), (4, 5)):
        save_step(path, step, metrics={"loss": loss}, **ranked)
    assert (best.refresh(), latest.refresh(), best.step, latest.step) == (True, True, 3, 4)

    with tc.Manager(path, {"model": (model := model_at(0))}, **ranked) as manager:
        manager.restore(1)
        model.load_state_dict(model_at(2).state_dict())
        manager.save(2, {"loss": 3})
    assert (best.refresh(), latest.refresh(), best.step, latest.step) == (True, True, 1, 2)
    assert (answer_of(best), answer_of(latest)) == (answer_at(1), answer_at(2))


def test_it_sees_a_superseded_step_replaced_before_the_record_says_so(path):
    write_steps(path, [1, 3])
    follower = tc.Follower(path, model_at(0), poll_seconds=None)
    with tc.Manager(path, {"model": (model := model_at(0))}, background=False) as manager:
        manager.restore(1)
        manager.save(2)
        records = {file: file.read_bytes() for file in path.glob("run*.pb")}
        assert (follower.refresh(), follower.step, len(records)) == (True, 2, 2)
        model.load_state_dict(model_at(4).state_dict())
        manager.save(3)
    for file, contents in records.items():
        file.write_bytes(contents)
    assert (follower.refresh(), follower.step, answer_of(follower)) == (True, 3, answer_at(4))


def test_it_follows_one_checkpoint_and_a_run_that_starts_again(path, tmp_path):
    follower = tc.Follower(path, lambda: model_at(0), poll_seconds=None)
    with pytest.raises(tc.NotFoundError, match="no step to serve yet"):
        answer_of(follower)
    assert not follower.wait(seconds=0)
    for seed in (1, 2):
        tc.save(path, model_at(seed))
        assert (follower.refresh(), follower.refresh()) == (True, False)
        assert answer_of(follower) == answer_at(seed)

    save_step(tmp_path / "run", 9)
    follower = tc.Follower(tmp_path / "run", model_at(0), poll_seconds=None)
    save_step(tmp_path / "run", 1, overwrite=True)
    assert follower.refresh()
    assert (follower.step, answer_of(follower)) == (1, answer_at(1))


def test_options_choose_the_weights(path):
    tc.save(path, {"teacher": model_at(1), "student": nn.ModuleDict({"body": model_at(2)})})
    with torch.device("meta"):
        empty = nn.Sequential(*(nn.Linear(16, n) if n else nn.ReLU() for n in (16, 0, 16, 0, 2)))
    assert answer_of(tc.Follower(path, empty, select="teacher")) == answer_at(1)

    options = {"select": "student", "rename": {"body": ""}, "exclude": "body.4", "cast": True}
    with tc.Follower(path, model_at(0).double(), **options).lease() as (model, _):
        assert torch.equal(model[0].weight, model_at(2)[0].weight.double())
        assert torch.equal(model[4].weight, model_at(0)[4].weight.double())


def test_a_weight_that_a_request_has_changed_is_read_again(path):
    same = model_at(1)
    save_step(path, 1, same)
    follower = tc.Follower(path, model_at(0), poll_seconds=None)
    for step in (2, 3, 4):
        with follower.lease() as (model, _), torch.no_grad():
            model[0].weight.zero_()
        save_step(path, step, same)
        assert follower.refresh()
        assert answer_of(follower) == answer_at(1)


def test_mistakes_are_refused(path, tmp_path):
    save_step(path, 1)
    one = model_at(0)
    for model, options, error, text in [
        (lambda: one, {}, tc.InvalidArgumentError, "share '0.weight'"),
        (nn.Linear(2, 2), {}, tc.MismatchError, "no step of .* can be served"),
        (one, {"step": 3}, tc.InvalidArgumentError, "'latest' or 'best'"),
        (one, {"poll_seconds": 0}, tc.InvalidArgumentError, "poll_seconds"),
        (one, {"select": ["a", "b"]}, tc.InvalidArgumentError, "one key"),
        (tmp_path / "none.pt2", {}, tc.NotFoundError, "none.pt2"),
        (path / "1" / "manifest.pb", {}, tc.InvalidArgumentError, "AOTInductor"),
    ]:
        with pytest.raises(error, match=text):
            tc.Follower(path, model, **options)


def test_a_model_that_a_copy_would_still_refer_to_is_refused(path):
    save_step(path, 1)
    wrapped, hooked = model_at(0), model_at(0)
    forward = wrapped.forward
    wrapped.forward = lambda batch: forward(batch) + 0
    hooked[0].register_forward_hook(lambda *_: hooked[2].weight)
    for model in (wrapped, hooked):
        with pytest.raises(tc.InvalidArgumentError, match="refers to it"):
            tc.Follower(path, model)


def test_autocast_keeps_no_old_weights(path):
    follower = tc.Follower(path, model_at(0), poll_seconds=None)
    with torch.autocast("cpu"):
        for step in range(1, 5):
            save_step(path, step)
            assert follower.wait(step, 0)
            assert answer_of(follower) == answer_at(step)
    follower.close()
    assert not follower.wait(9)


def test_a_dropped_follower_stops(path):
    save_step(path, 1)
    follower = tc.Follower(path, model := model_at(0), poll_seconds=0.01)
    polling, model = follower._polling, weakref.ref(model)
    del follower
    polling.join(60)
    gc.collect()
    assert not polling.is_alive()
    assert model() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_atomic_restore_is_all_or_nothing(path, dtype):
    def state_of(seed):
        wide = torch.full((300, 500), seed).t()
        return {"model": model_at(seed).to(dtype), "wide": wide, "epoch": seed}

    live = state_of(0)
    weight = live["model"][0].weight
    tc.save(path, state_of(1) | {"model": model_at(1)})
    tc.restore(path, live, atomic=True, cast=True)
    tc.save(path, state_of(2))
    flip_data_bit(path)

    with pytest.raises(tc.CorruptionError) as caught:
        tc.restore(path, live, atomic=True)

    assert "partly written" not in str(caught.value)
    assert live["epoch"] == 1
    assert torch.equal(live["wide"], state_of(1)["wide"])
    assert live["model"][0].weight is weight
    assert live["model"](INPUT.to(dtype)).sum().item() == answer_at(1)


@pytest.mark.parametrize("evaluates", [True, False])
def test_it_serves_in_evaluation_mode_unless_it_is_told_not_to(path, evaluates):
    trained = torch.nn.BatchNorm1d(2)
    with (
        tc.Manager(path, {"model": trained}, background=False) as manager,
        tc.Follower(path, torch.nn.BatchNorm1d(2), poll_seconds=None, eval=evaluates) as follower,
    ):
        for step in range(1, 5):
            manager.save(step)
            follower.refresh()
            with follower.lease() as (model, _):
                assert model.training != evaluates
                assert model.running_mean.equal(trained.running_mean)
                model(torch.randn(4, 2) + 5)


def test_it_tells_of_switches_errors_and_what_was_saved_beside_the_weights(path):
    state, switches = {"model": torch.nn.Linear(2, 2)}, []

    def on_switch(lease):
        switches.append((lease.step, lease.metadata))
        if lease.step == 4:
            raise ValueError("the cache is full")

    manager = tc.Manager(path, state, keep_last=1, background=False)
    follower = tc.Follower(path, torch.nn.Linear(2, 2), poll_seconds=None, on_switch=on_switch)
    manager.save(1, {"loss": 2.0}, metadata="first", assets={"words.json": ["a"]})
    follower.refresh()
    fitting, state["model"] = state["model"], torch.nn.Linear(3, 3)
    manager.save(2)
    manager.wait()

    assert not follower.refresh()
    assert isinstance(follower.last_error, tc.MismatchError)
    with follower.lease() as lease:
        assert (lease.metrics, lease.asset("words.json")) == ({"loss": 2.0}, ["a"])
        assert (list(lease.assets), lease.path) == (["words.json"], str(path / "1"))
    state["model"] = fitting
    manager.save(3)
    assert follower.refresh()
    assert follower.last_error is None
    manager.save(4)
    assert follower.refresh()
    assert "the cache is full" in str(follower.last_error)
    assert switches == [(1, "first"), (3, None), (4, None)]
    manager.close()
