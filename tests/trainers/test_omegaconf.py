"""OmegaConf's resolvers are never run, since what they fetch may be a secret."""

import pytest
import torch
from omegaconf import OmegaConf

import torchcairn as tc
from helpers import ROOT
from torchcairn.integrations import dcp
from torchcairn.integrations.lightning import CheckpointIO

SECRET = "dummy-secret-0123456789"
# The oldest release that is tested has no other way to register one.
pytestmark = pytest.mark.filterwarnings("ignore:register_new_resolver")


@pytest.fixture(autouse=True)
def calls():
    """Of the resolver, of which a test may leave none."""
    made = []
    OmegaConf.register_new_resolver("vault", lambda *_: made.append(1) or SECRET, replace=True)
    yield made
    OmegaConf.clear_resolver("vault")
    assert not made


def written(name="key"):
    call = f"${{vault:{name}}}"
    return {
        "rate": len(name),
        "token": call,
        "logger": {"key": "${token}", "url": "https://${token}@host", "all": [call, {"in": call}]},
        "alias": "${logger}",
        "by_flag": {True: call},
        "unset": "???",
    }


class Tuned(torch.optim.SGD):
    pass


class Table(dict):
    pass


def holding(owner, config):
    owner.config = config
    return owner


def assert_no_secret(folder):
    files = [it for it in folder.rglob("*") if it.is_file()]
    assert files
    assert not any(SECRET.encode() in it.read_bytes() for it in files)


@pytest.mark.parametrize(
    "state_of",
    [
        lambda config: config,
        lambda config: {"config": config},
        lambda config: {"box": tc.Value(config)},
        lambda config: tc.Checkpoint(config=config),
        lambda config: {"opt": holding(Tuned([torch.zeros(1)]), config)},
        lambda config: {"table": holding(Table(), config)},
    ],
)
def test_a_configuration_is_saved_and_restored_as_written(tmp_path, state_of):
    tc.save(tmp_path, state_of(OmegaConf.create(written())))
    assert_no_secret(tmp_path)
    tc.restore(tmp_path, state_of(live := OmegaConf.create(written("another"))))
    assert OmegaConf.to_container(live) == written()


@pytest.mark.parametrize("contents", [lambda it: [it], lambda it: {1.5: it}])
def test_so_is_one_that_is_replaced_whole(tmp_path, contents):
    tc.save(tmp_path, {"config": OmegaConf.create(contents("${vault:a}"))})
    tc.restore(tmp_path, {"config": (live := OmegaConf.create(contents("${vault:b}")))})
    assert OmegaConf.to_container(live) == contents("${vault:a}")


def test_a_torch_save_file_restores_into_one(tmp_path):
    torch.save({"token": "${vault:a}"}, tmp_path / "old.pt")
    tc.restore(tmp_path / "old.pt", live := OmegaConf.create({"token": "${vault:b}"}))
    assert OmegaConf.to_container(live) == {"token": "${vault:a}"}


def test_what_was_stored_resolved_restores_as_written():
    live = OmegaConf.create({"rate": 0, "model": {"twice": "${vault:a}", "empty": {}}})
    stored = ROOT / "tests/data/omegaconf"
    assert tc.load(stored)["model"]["twice"] == 3
    tc.restore(stored, live)
    assert OmegaConf.to_container(live) == {"rate": 3, "model": {"twice": "${rate}", "empty": {}}}


def test_metadata_and_assets(tmp_path):
    config = OmegaConf.create({"a.json": {"token": "${vault:a}"}})
    for options in ({"metadata": config}, {"assets": {"config.json": config}}):
        with pytest.raises(tc.InvalidArgumentError):
            tc.save(tmp_path, 1, **options)
    tc.save(tmp_path, 1, assets=config)
    assert tc.load_asset(tmp_path, "a.json") == {"token": "${vault:a}"}


def test_the_drop_in_for_dcp(tmp_path):
    dcp.save({"config": OmegaConf.create(written())}, checkpoint_id=tmp_path)
    assert_no_secret(tmp_path)
    dcp.load({"config": (live := OmegaConf.create(written("another")))}, checkpoint_id=tmp_path)
    assert OmegaConf.to_container(live) == written()


def test_lightning_keeps_what_a_part_refers_to_and_no_more(tmp_path, calls):
    config = OmegaConf.create(written() | {"password": SECRET})
    plugin = CheckpointIO()
    hyperparameters = {"whole": OmegaConf.create(written()), "part": config.logger}
    plugin.save_checkpoint({"hyper_parameters": hyperparameters}, tmp_path / "a.ckpt")
    loaded = plugin.load_checkpoint(tmp_path / "a.ckpt")["hyper_parameters"]
    assert_no_secret(tmp_path)
    assert OmegaConf.to_container(loaded["whole"]) == written()
    assert OmegaConf.to_container(loaded["part"]) == written()["logger"]
    assert not calls
    assert loaded["part"].url == f"https://{SECRET}@host"
    calls.clear()
