"""Other formats in S3, against a real server."""

import os

import pytest
import torch

import object_store
import torchcairn as tc
from abilities import needs_remote_driver
from helpers import assert_same, flip_data_bit

BUCKET = f"s3://{object_store.BUCKET}"

pytestmark = [
    pytest.mark.skipif(object_store.MINIO is None, reason="minio is not on PATH"),
    needs_remote_driver,
]


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    with object_store.Server(tmp_path_factory.mktemp("minio")) as running:
        for name in list(os.environ):
            if not object_store.is_inherited(name):
                monkeypatch.delenv(name)
        for name, value in object_store.client_settings(running.endpoint).items():
            monkeypatch.setenv(name, value)
        yield running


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
