"""Starting from another run's weights, which covers Caffe2's model_helper checkpoints."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchcairn as tc
from helpers import assert_same, small_model, train
from ranks import run_ranks


@pytest.fixture
def source(path):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.9)
    with tc.Manager(path, {"model": model, "opt": optimizer}, metric="loss") as manager:
        for epoch in manager.epochs(3):
            train(model, optimizer, [epoch])
            manager.report({"loss": [3, 1, 2][epoch]})
    return model


def test_weights_only_with_other_shapes_skipped_and_reported(path, source):
    model = nn.Sequential(*small_model(1)[:3], nn.Linear(8, 7), nn.Linear(7, 1, bias=False))
    start = tc.warm_start(path, model)
    assert (start.epoch, start.learning_rate, start.best_metric) == (2, 0.25, 1)
    assert (start.status.mismatched, start.status.missing, start.status.unused) == (
        ["3.bias", "3.weight"],
        ["4.weight"],
        [],
    )
    assert_same(model[:3].state_dict(), source[:3].state_dict())


def test_floats_are_cast_and_skipped_keys_are_logged_at_once(path, caplog):
    tc.save(path, saved := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).bfloat16())
    start = tc.warm_start(path, model := nn.Sequential(nn.Linear(2, 2)))
    assert "1.weight" in caplog.text
    assert start.status.restored == start.status.cast == ["0.bias", "0.weight"]
    assert_same(model[0].weight.data, saved[0].weight.data.float())


def test_most_of_the_weights_are_left_behind_only_by_name(path):
    tc.save(path, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 20)))
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    before = model[0].weight.clone()
    with pytest.raises(tc.MismatchError, match=r"(?s)no place for 240 B of the 264 B.*exclude"):
        tc.warm_start(path, model)
    assert torch.equal(model[0].weight, before)
    assert tc.warm_start(path, model, exclude="1").status.restored == ["0.bias", "0.weight"]


def test_select_names_one_key(path):
    tc.save(path, {"a": small_model(1), "b": small_model(2)})
    assert_same(tc.load_inference(path, select="b"), small_model(2).state_dict())
    with pytest.raises(tc.InvalidArgumentError, match="one key"):
        tc.warm_start(path, small_model(), select=["a", "b"])


def test_reset_forgets_where_the_other_run_stood(path, source):
    start = tc.warm_start(path / "2", model := small_model(1), reset=True)
    assert (start.epoch, start.learning_rate, start.best_metric) == (None, None, None)
    assert_same(model.state_dict(), source.state_dict())


def test_a_lazy_layer_is_really_loaded_and_a_new_head_stays_new(path, source):
    model = nn.ModuleDict({"first": nn.LazyLinear(8)})
    start = tc.warm_start(path, model, rename={"0": "first"}, exclude="1")
    assert start.status.expect_partial().restored == ["first.bias", "first.weight"]
    assert_same(model["first"].weight, source[0].weight)
    model["3"] = nn.Linear(8, 2)
    assert not torch.equal(model["3"].weight, source[3].weight)


def test_a_plain_checkpoint_keeps_names_dtypes_and_progress_apart(path):
    weights = {
        "a": {"w": torch.ones(1).double()},
        "b": {"w": torch.zeros(1).half()},
        "lr": torch.tensor(9.0),
    }
    tc.save(path, {"model": weights, "epoch": 4, "lr": 0.5})
    live = {
        "a": {"w": torch.zeros(1).double()},
        "b": {"w": torch.ones(1).half()},
        "lr": torch.tensor(0.0),
    }
    start = tc.warm_start(path, live)
    assert (start.epoch, start.learning_rate, start.best_metric) == (4, 0.5, None)
    assert_same(live, weights)


def test_weights_that_cannot_be_told_apart_must_be_named(path):
    tc.save(path, {"teacher": small_model(0), "student": small_model(1)})
    with pytest.raises(tc.NotFoundError, match="select"):
        tc.warm_start(path, small_model(2))
    tc.warm_start(path, model := small_model(2), select="student")
    assert_same(model.state_dict(), small_model(1).state_dict())


def start_replica(rank, path):
    model = nn.parallel.DistributedDataParallel(small_model(1))
    tc.warm_start(path, model, group=dist.group.WORLD, broadcast=True).status.assert_consumed()
    assert_same(model.module.state_dict(), tc.load_inference(path))


@pytest.mark.usefixtures("source")
def test_replicas_get_parameters_and_buffers(path):
    run_ranks(2, start_replica, path)


def test_layers_under_other_names_are_refused_beside_a_large_embedding(path):
    def model(name):
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        return nn.ModuleDict({"embedding": nn.Embedding(200, 8), name: layers})

    tc.save(path, {"model": model("layers")})
    with pytest.raises(tc.MismatchError, match="Rename what has another name"):
        tc.warm_start(path, model("blocks"))
    assert (
        len(tc.warm_start(path, model("blocks"), rename={"layers": "blocks"}).status.restored) == 9
    )
