"""A real S3 server, which is the only one that these tests can reach."""

import os
import shutil
import uuid

import pytest

import object_store
from abilities import REMOTE_DRIVER
from gateway import Gateway
from object_store import BUCKET, Relay, Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if object_store.MINIO is None or REMOTE_DRIVER is None:
        pytest.skip("minio is not on PATH, or the package was built without Arrow")
    with Server(tmp_path_factory.mktemp("minio")) as running:
        yield running
    shutil.rmtree(running.directory)


@pytest.fixture(autouse=True)
def _only_the_test_server(server, monkeypatch):
    for name in list(os.environ):
        if not object_store.is_inherited(name):
            monkeypatch.delenv(name)
    for name, value in object_store.client_settings(server.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")


@pytest.fixture
def relay(server, monkeypatch, _only_the_test_server):
    relay = Relay(server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    yield relay
    relay.close()


@pytest.fixture
def gateway(server, monkeypatch, _only_the_test_server):
    gateway = Gateway(server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.endpoint)
    yield gateway
    gateway.close()


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def url(prefix):
    return f"s3://{BUCKET}/{prefix}"
