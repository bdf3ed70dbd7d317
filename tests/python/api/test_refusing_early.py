"""A manager refuses a state when it opens, and a later refusal costs no work."""

import argparse
import resource

import pytest
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import torchcairn as tc
from helpers import small_model, train
from ranks import run_ranks


class Opaque:
    pass


class NotReady:
    def state_dict(self):
        raise RuntimeError("it has not run yet")

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("more", "options", "error", "complaint"),
    [
        ({"x": Opaque()}, {}, tc.UnsupportedError, "'x'"),
        ({"args": {"token": 1}}, {"exclude": "token"}, tc.InvalidArgumentError, "'token'"),
        ({}, {"store_as": {"ema": torch.half}}, tc.InvalidArgumentError, "store_as names 'ema'"),
        ({}, {"inference": "modle"}, tc.InvalidArgumentError, "inference names 'modle'"),
        ({"a.b": 1, "a": {"b": 2}}, {}, tc.InvalidArgumentError, "the key 'a.b'"),
    ],
)
def test_it_refuses_before_it_touches_the_run(tmp_path, more, options, error, complaint):
    with tc.Manager(tmp_path, {"w": torch.ones(2)}) as manager:
        manager.save(1)
    with pytest.raises(error, match=complaint):
        tc.Manager(tmp_path, {"w": torch.ones(2), **more}, overwrite=True, **options)
    assert tc.Manager(tmp_path, more, read_only=True, **options).steps() == [1]


def test_it_takes_a_state_that_is_not_ready_and_leaves_it_as_it_is(tmp_path):
    with torch.device("meta"):
        model = small_model()
    loader = StatefulDataLoader(range(9), shuffle=True)
    state = {"model": model, "loader": loader, "later": NotReady(), "ema": None}
    before = torch.get_rng_state()
    tc.Manager(tmp_path, state, exclude="later.x", store_as={"ema.module": torch.half}).close()
    assert torch.equal(torch.get_rng_state(), before)


def test_an_exclusion_may_name_slots_that_are_yet_to_come_and_keys_that_have_gone(tmp_path):
    model = small_model()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "cache": {"x": 1}}
    exclude = ["optimizer.state.model.0", "cache.x"]
    with tc.Manager(tmp_path, state, exclude=exclude) as manager:
        train(model, state["optimizer"], [0])
        state["cache"] = {"y": 2}
        manager.save(1)
        assert manager.restore() == 1
    assert not any(it.startswith(exclude[0]) for it in tc.inspect(tmp_path).tensors)


def test_an_exclusion_that_names_nothing_is_refused_by_every_call(path, tmp_path):
    state = {"args": argparse.Namespace(token="secret"), "w": torch.ones(2)}
    complaint = pytest.raises(tc.InvalidArgumentError, match="exclude names 'token'")
    with complaint:
        tc.save(path, state, exclude="token")
    assert not path.exists()
    tc.save(path, state)
    for call in (
        lambda **it: tc.restore(path, state, strict=False, **it),
        lambda **it: tc.load(path, **it),
        lambda **it: tc.convert(path, tmp_path / "copy", **it),
    ):
        with complaint:
            call(exclude="token")


def excludes_what_one_has(rank, path):
    state = {"w": torch.ones(2)} | ({"writer": Opaque()} if rank == 1 else {})
    tc.save(path, state, exclude="writer")
    tc.restore(path, state, exclude="writer", group=dist.group.WORLD)
    with pytest.raises(tc.InvalidArgumentError, match="exclude names 'writers'"):
        tc.save(path, {"w": torch.ones(2)}, exclude="writers")
    with pytest.raises(tc.UnsupportedError, match="'writer'"):
        tc.Manager(f"{path} run", state)


def test_one_rank_with_the_key_is_enough(path):
    run_ranks(2, excludes_what_one_has, path)


def meets_an_object_later(rank, run, options):
    state = {"w": torch.zeros(2), "later": None}
    with tc.Manager(run, state, keep_last=1, **options) as manager:
        manager.save(1)
        state["w"].fill_(2)
        state["later"] = Opaque() if rank == 0 else None
        with pytest.raises(tc.UnsupportedError, match=r"'later'.*The step was saved without it"):
            manager.save(2, {"loss": 0.5})
        if not options:
            assert manager.steps() == [1, 2]
            assert tc.inspect(run / "2").metrics == {"loss": 0.5}

    live = {"w": torch.zeros(2), "later": 5}
    with tc.Manager(run, live, **options) as manager:
        with pytest.raises(tc.MismatchError, match="later: it could not be stored"):
            manager.restore()
        assert manager.restore(exclude="later") == 2
        assert (live["w"].tolist(), live["later"]) == ([2, 2], 5)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("has_nodes", [False, True])
def test_a_later_save_stores_what_it_can_before_it_raises(tmp_path, size, has_nodes):
    options = {"node_directory": tmp_path / "node", "copies": 1} if has_nodes else {}
    run_ranks(size, meets_an_object_later, tmp_path / "run", options)


def test_the_step_can_be_saved_whole_afterwards(tmp_path):
    state = {"w": torch.zeros(2), "later": None}
    with tc.Manager(tmp_path, state, keep_last=1) as manager:
        manager.save(1)
        state["later"] = torch.empty(2, device="meta")
        with pytest.raises(tc.UnsupportedError, match=r"'later' has no data.*saved without it"):
            manager.save(2)
        with pytest.raises(tc.UnsupportedError, match=r"'later'.*saved without it"):
            tc.load(tmp_path / "2")
        state["later"] = 3
        assert manager.save(2)
        assert manager.steps() == [2]
    assert tc.load(tmp_path)["later"] == 3


def retries_a_step(rank, run):
    state = {"w": torch.zeros(2), "later": None}
    with tc.Manager(run, state, every_steps=100) as manager:
        state["later"] = Opaque() if rank == 0 else None
        manager.report({"accuracy": 0.9})
        with pytest.raises(tc.UnsupportedError, match="saved without it"):
            manager.save(2, {"loss": 0.5}, force=True, metadata={"a": 1}, assets={"first": b"1"})
        state["later"] = 3
        assert manager.save(2, {"loss": 0.25}, force=True, assets={"second": b"2"})
        assert manager.save(3, force=True)

    info = tc.inspect(run / "2")
    assert (info.metrics, info.metadata) == ({"accuracy": 0.9, "loss": 0.25}, {"a": 1})
    assert sorted(info.assets) == ["first", "second"]
    assert not tc.inspect(run / "3").metrics


@pytest.mark.parametrize("size", [1, 2])
def test_a_retry_keeps_what_the_step_was_saved_with(tmp_path, size):
    run_ranks(size, retries_a_step, tmp_path / "run")


def refuse_a_step(manager):
    manager.state["later"] = Opaque()
    manager.report({"accuracy": 0.9})
    with pytest.raises(tc.UnsupportedError, match="saved without it"):
        manager.save(2, {"loss": 0.5}, metadata={"a": 1}, assets={"first": b"1"})
    manager.state["later"] = 3


def fail_for_storage(manager, step):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(tc.StorageError):
            manager.save(step) and manager.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "between",
    [
        lambda manager: manager.save(1, {"late": 1.0}),
        lambda manager: manager.save_recovery(2, 7),
        lambda manager: fail_for_storage(manager, 2),
    ],
)
def test_a_retry_keeps_that_whatever_comes_between(tmp_path, between):
    with tc.Manager(tmp_path, {"w": torch.zeros(2**19), "later": None}) as manager:
        manager.save(1)
        refuse_a_step(manager)
        between(manager)
        manager.report({"loss": 0.25})
        assert manager.save(2)
    info = tc.inspect(tmp_path / "2")
    assert (info.metrics, info.metadata) == ({"accuracy": 0.9, "loss": 0.25}, {"a": 1})
    assert list(info.assets) == ["first"]


def test_nothing_of_a_refused_try_outlives_a_rollback(tmp_path):
    with tc.Manager(tmp_path, {"w": torch.zeros(2), "later": None}) as manager:
        manager.save(1)
        refuse_a_step(manager)
        manager.restore(1)
        manager.state["w"].fill_(5)
        assert manager.save(2)
    info = tc.inspect(tmp_path / "2")
    assert (info.metrics, info.metadata, list(info.assets)) == ({}, None, [])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("restores", "kept"), [(False, {"loss": 0.5}), (True, {})])
def test_a_failed_save_leaves_its_metrics_to_a_retry_of_that_state(
    tmp_path, background, restores, kept
):
    with tc.Manager(tmp_path, {"w": torch.zeros(2**19)}, background=background) as manager:
        manager.report({"loss": 0.5})
        fail_for_storage(manager, 1)
        if restores:
            assert manager.restore() is None
        assert manager.save(1)
    assert tc.inspect(tmp_path / "1").metrics == kept


def misses_assets_too(rank, folder):
    def fails(directory):
        raise OSError("no tokenizer")

    state = {"w": torch.zeros(2), "later": None}
    with tc.Manager(folder / "run", state, every_steps=100) as manager:
        state["later"] = Opaque() if rank == 0 else None
        assert not manager.save(2, assets={"gone": folder / "gone", "made": fails, "kept": b"1"})
        with pytest.raises(tc.UnsupportedError, match=r"'later'.*saved without it") as caught:
            manager.save(2, force=True)
        assert [str(caught.value).count(it) for it in ("asset 'gone'", "no tokenizer")] == [1, 1]
    assert list(tc.inspect(folder / "run" / "2").assets) == ["kept"]


@pytest.mark.parametrize("size", [1, 2])
def test_the_refusal_also_names_an_earlier_calls_asset_that_is_left_out(tmp_path, size):
    run_ranks(size, misses_assets_too, tmp_path)


@pytest.mark.parametrize("key", ["average", "optimizer", "scheduler"])
def test_a_saved_object_that_meets_none_is_refused_before_anything_changes(path, key):
    def state(seed):
        optimizer = torch.optim.Adam((model := small_model(seed)).parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return {
            "model": model,
            "average": small_model(),
            "optimizer": optimizer,
            "scheduler": scheduler,
        }

    tc.save(path, state(0))
    live = state(1) | {key: None}
    with pytest.raises(tc.MismatchError, match=f"{key}.*no live one"):
        tc.restore(path, live)
    assert live["model"][0].weight.equal(small_model(1)[0].weight)
