"""Which key is taken for the weights for inference."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchcairn as tc
from command import report
from command import run as run_command
from helpers import data_files, small_model


def meter(*shape):
    module = nn.Module()
    module.register_buffer("total", torch.zeros(shape))
    return module


@pytest.mark.parametrize(
    ("further", "key"),
    [
        ({"loss_ema": meter()}, "net"),
        ({"loss_ema": 0.5, "ema_rate": torch.ones(2)}, "net"),
        ({"loss_ema": meter(), "net_ema": small_model()}, "net_ema"),
        ({"model": small_model(), "ema_per_class": meter(5)}, "model"),
    ],
)
def test_only_a_copy_of_a_model_counts_as_its_average(path, further, key):
    tc.save(path, further | {"net": small_model()})
    assert tc.inspect(path).inference == key


def trained_with_average(value):
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    average = AveragedModel(model)
    nn.init.constant_(model.weight, value)
    return {"model": model, "swa": average}


def served_weights(run, folder):
    """As each way of getting them sees them."""
    tc.export(run, folder / "exported")
    run_command("export", run, folder / "by-command")
    tc.warm_start(run, warm := nn.Linear(2, 2, bias=False))
    with tc.Follower(run, nn.Linear(2, 2, bias=False)) as follower:
        followed = follower(torch.eye(2))
    loaded = [tc.load_inference(it) for it in (run, folder / "exported", folder / "by-command")]
    return {it[0, 0].item() for it in (warm.weight, followed, *(it["weight"] for it in loaded))}


def test_an_average_counts_from_its_first_update(tmp_path, path):
    state = trained_with_average(7)
    with tc.Manager(path, state, background=False) as manager:
        manager.save(1)
        assert served_weights(path, tmp_path / "1") == {7}
        assert tc.inspect(path).inference == report("show", path)["inference"] == "model"
        assert tc.load_inference(path, select="swa.module")["weight"][0, 0] == 0

        state["swa"].update_parameters(state["model"])
        nn.init.constant_(state["model"].weight, 9)
        manager.save(2)
        assert served_weights(path, tmp_path / "2") == {7}
        assert tc.inspect(path).inference == "swa.module"
    tc.average([path / "1", path / "2"], tmp_path / "mean")
    assert tc.load_inference(tmp_path / "mean")["weight"][0, 0] == 8


def test_an_unused_average_gives_way_to_one_that_is_used(path):
    state = trained_with_average(7)
    state["later"] = AveragedModel(state["model"])
    state["later"].update_parameters(state["model"])
    tc.save(path, state)
    assert tc.inspect(path).inference == "later.module"


def test_an_unused_average_in_a_torch_save_file(tmp_path):
    state = trained_with_average(7)
    saved = {"model": state["model"].state_dict(), "model_ema": state["swa"].state_dict()}
    torch.save(saved, tmp_path / "a.pt")
    assert tc.load_inference(tmp_path / "a.pt")["weight"][0, 0] == 7


def test_an_unused_average_alone_is_refused(path):
    tc.save(path, {"swa": trained_with_average(7)["swa"]})
    assert tc.inspect(path).inference is None
    with pytest.raises(tc.NotFoundError, match=r"'swa\.module'.* never updated.* select"):
        tc.load_inference(path)


def test_inspect_does_without_the_counter_of_an_average(path):
    tc.save(path, trained_with_average(7))
    data_files(path)[0].unlink()
    assert tc.inspect(path).inference is None


def test_the_average_of_another_network_is_not_the_weights(path):
    actor, critic = nn.Linear(2, 3), nn.Linear(5, 1)
    for network, key in ((critic, "model"), (actor, "target.module")):
        (target := AveragedModel(network)).update_parameters(network)
        tc.save(path, {"model": actor, "critic": critic, "target": target})
        assert tc.inspect(path).inference == key
