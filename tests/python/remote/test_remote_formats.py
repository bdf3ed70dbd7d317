"""Other formats in S3, against a real server."""

import contextlib
import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import object_store
import torchcairn as tc
from helpers import ROOT, assert_same, flip_data_bit
from pages import run_page

BUCKET = f"s3://{object_store.BUCKET}"


def test_conversions_write_to_a_bucket_and_read_from_it(server, path):
    state = {"a": torch.randn(100), "b": torch.randn(100)}
    tc.save(path, state)
    for to in ("safetensors", "tf"):
        tc.convert(path, f"{BUCKET}/{to}/model", to, shard_size=400)
        assert len(server.keys(f"{to}/")) == 3
        assert_same(tc.load(f"{BUCKET}/{to}/model"), state)
        with pytest.raises(tc.AlreadyExistsError):
            tc.convert(path, f"{BUCKET}/{to}/model", to)
    with pytest.raises(tc.UnsupportedError, match="local path"):
        tc.convert(path, f"{BUCKET}/model.pt", "torch")

    flip_data_bit(path)
    with pytest.raises(tc.CorruptionError):
        tc.convert(path, f"{BUCKET}/failed", "safetensors", shard_size=400)
    assert not server.keys("failed")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_pickled_formats_are_read_from_a_bucket_a_record_at_a_time(server, tmp_path, monkeypatch):
    state = {"large": torch.randn(2**22), "small": torch.randn(10, 10)}
    (files := tmp_path / "files").mkdir()
    torch.save(state, files / "a.pt")
    torch.save(state | {"sparse": torch.eye(3).to_sparse()}, files / "sparse.pt")
    np.savez(files / "a.npz", **state)
    dcp.save(state, checkpoint_id=files / "dcp")
    tc.save(f"{BUCKET}/holder", {}, assets={"": files})
    prefix = next(it for it in server.keys("holder/") if it.endswith("a.pt")).removesuffix("a.pt")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    for name in ("a.pt", "a.npz", "dcp"):
        with tc.open(f"{BUCKET}/{prefix}{name}") as checkpoint:
            assert_same(checkpoint["small"][2:4], state["small"][2:4])
            assert 0 < sum(it.stat().st_size for it in scratch.rglob("*") if it.is_file()) < 2**20
            assert_same(checkpoint["large"][...], state["large"])
        assert not list(scratch.iterdir())
    assert_same(tc.load(f"{BUCKET}/{prefix}sparse.pt")["sparse"].to_dense(), torch.eye(3))


def test_an_archive_of_libtorch_is_read_from_a_bucket(server):
    samples = ROOT / "tests" / "data" / "libtorch"
    tc.save(f"{BUCKET}/archives", {}, assets={"": samples})
    for name in ("nest.pt", "tensors.pt"):
        key = next(it for it in server.keys("archives/") if it.endswith(name))
        assert_same(tc.load(f"{BUCKET}/{key}"), tc.load(samples / name))


def test_the_bucket_can_be_in_the_host_name(server, monkeypatch):
    monkeypatch.setenv("TORCHCAIRN_S3_ADDRESSING", "virtual")
    with contextlib.closing(object_store.Relay(server)) as relay:
        relay.watch = (sent := []).append
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint.replace("127.0.0.1", "localhost"))
        tc.save(f"{BUCKET}/virtual", {"a": 1})
    assert f"host: {object_store.BUCKET}.localhost:".encode() in b"".join(sent).lower()
    assert "virtual/manifest.pb" in server.keys("")
    monkeypatch.setenv("TORCHCAIRN_S3_ADDRESSING", "host")
    with pytest.raises(tc.InvalidArgumentError, match="'auto' or 'virtual'"):
        tc.load(f"{BUCKET}/virtual")


def test_a_file_with_more_parts_than_s3_takes_is_refused_before_any_is_sent(server, tmp_path):
    size = 10**11 + 10**10
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (huge := tmp_path / "huge.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)  # It takes no room.
    for name, to in [("a.safetensors", "safetensors"), ("a", "safetensors"), ("a", "tf")]:
        with pytest.raises(tc.UnsupportedError, match="at most 105 GB"):
            tc.convert(huge, f"{BUCKET}/huge/{name}", to)
    assert not server.keys("huge")


def test_the_example_in_the_docs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(0, "docs/guides/storage.md", tmp_path)
    assert "runs/gpt/1/manifest.pb" in server.keys("runs/")


@pytest.mark.parametrize("left_out", [(), ("manifest.pb", "run.pb")])
def test_what_a_release_stored_in_a_bucket_opens(server, prefix, url, left_out):
    stored = ROOT / "tests/data/bucket/run"
    for file in stored.rglob("*.*"):
        if file.name not in left_out:
            server.request("PUT", f"{prefix}/{file.relative_to(stored)}", body=file.read_bytes())
    for path in (url, stored):
        with tc.Manager(path, state := {"w": torch.zeros(3)}, read_only=True) as manager:
            assert (manager.restore(), manager.steps(), manager.best_step()) == (3, [1, 2, 3], 3)
        assert_same(state["w"], torch.full([3], 3.0))


def test_a_run_is_copied_to_a_bucket_trimmed_there_and_copied_back(server, tmp_path):
    state = {"model": torch.zeros(999), "optimizer": torch.ones(999)}
    with tc.Manager(tmp_path / "run", state, metric="loss") as manager:
        for step, loss in enumerate([0.5, 0.1, 0.3]):
            state["model"] += 1
            manager.save(step, {"loss": loss}, assets={"a/b": b"c"})
    (tmp_path / "run/log").write_text("text")
    url = f"{BUCKET}/moved"
    assert len(tc.copy(tmp_path / "run", url).copied) == 3
    assert tc.copy(tmp_path / "run", url).bytes == 0
    with tc.Manager(url, state, metric="loss", keep_last=3) as manager:
        assert manager.restore() == 2
        assert list(tc.trim(url, exclude="optimizer")) == [f"{url}/0", f"{url}/1"]
        manager.save(3, {"loss": 0.9})
    assert not server.keys("moved/0/")
    tc.copy(url, tmp_path / "back")
    assert sorted(it.name for it in (tmp_path / "back").iterdir()) == ["1", "2", "3", "log"]
    assert_same(tc.load(tmp_path / "back", step="best"), {"model": torch.full([999], 2.0)})
    assert tc.load_asset(tmp_path / "back", "a/b", step=1) == b"c"
