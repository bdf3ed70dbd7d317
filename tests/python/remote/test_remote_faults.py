"""S3 with rivals, damage and broken connections."""

import itertools

import pytest
import torch

import object_store
import torchcairn as tc
from helpers import assert_same, run_python, weights

MIB = 1 << 20


def after_bytes(count, action):
    """A watch that calls `action` for everything past the first `count` bytes."""
    sent = 0

    def watch(data):
        nonlocal sent
        sent += len(data)
        return sent > count and action()

    return watch


def test_a_rival_that_goes_on_from_a_commit_under_way_stops_its_writer(relay, server, url):
    """The rival commits just as this writer's manifest is on its way, after its receipt."""

    def commit_a_rival(data):
        if data.startswith((b"PUT", b"POST")) and b"/20/manifest.pb" in data[:200] and not rivals:
            settings = object_store.client_settings(server.endpoint)
            code = "import torchcairn as tc; tc.Manager(sys.argv[1], {}, keep_last=2).save(21)"
            rivals.append(run_python(code, url, env=object_store.environment_with(settings)))

    rivals = []
    manager = tc.Manager(url, {}, keep_last=1, background=False)
    manager.save(10)
    relay.watch = commit_a_rival
    with pytest.raises(tc.ConflictError, match=r"step 20 was written, but .* step 21"):
        manager.save(20)
    assert manager.steps() == [20, 21]
    tc.verify(f"{url}/20")


def test_a_manager_falls_back_from_a_damaged_object(server, prefix, url):
    state = {"w": torch.zeros(3)}
    with tc.Manager(url, state) as manager:
        manager.save(1)
        manager.save(2)
    [key] = [key for key in server.keys(f"{prefix}/2/") if key.endswith(".safetensors")]
    server.request("PUT", key, body=server.request("GET", key)[:-1] + b"!")
    with pytest.raises(tc.CorruptionError, match=key):
        tc.verify(f"{url}/2")
    with tc.Manager(url, state) as manager:
        assert manager.restore() == 1


def test_the_server_dies_during_a_save(server, relay, url):
    tc.save(url, weights(1))
    relay.watch = after_bytes(25 * MIB, server.kill)
    try:
        with pytest.raises(tc.StorageError, match=f"{url}.*Check the network"):
            tc.save(url, weights(48, seed=1), threads=2)
    finally:
        relay.watch = lambda data: False
        server.kill()
        server.start()
    assert_same(tc.load(url), weights(1))
    tc.save(url, weights(1, seed=2))
    assert_same(tc.load(url), weights(1, seed=2))


def test_a_failed_upload_is_aborted_and_never_completed(server, relay, prefix, url):
    sent = []
    relay.watch = lambda data: sent.append(data[:300]) or b"partNumber=2" in data[:300]
    with pytest.raises(tc.StorageError):
        tc.save(url, weights(24), threads=1)
    assert any(data.startswith(b"DELETE ") and b"uploadId=" in data for data in sent)
    assert not any(data.startswith(b"POST ") and b"uploadId=" in data for data in sent)
    assert server.keys(prefix) == []


def test_an_upload_is_aborted_once_the_store_is_back(relay, url):
    relay.watch = after_bytes(15 * MIB, lambda: True)
    with pytest.raises(tc.StorageError):
        tc.save(url, weights(24), threads=1)
    sent = []
    relay.watch = lambda data: sent.append(data[:300])
    tc.save(url, weights(1))
    assert [data.split()[0] for data in sent if b"uploadId=" in data] == [b"DELETE"]


def test_cut_connections_are_retried(relay, url):
    seen = set()

    def cuts_each_request_once(data):
        line = data.split(b"\r\n", 1)[0]
        is_new = line.endswith(b" HTTP/1.1") and line not in seen
        seen.add(line[:300])
        return is_new

    relay.watch = cuts_each_request_once
    tc.save(url, weights(12), threads=1)
    assert_same(tc.load(url), weights(12))
    assert any(b"partNumber=2" in line for line in seen)


@pytest.mark.parametrize("moment", [1, 2])
def test_a_checkpoint_replaced_between_two_requests_is_not_damage(server, relay, url, moment):
    tc.save(url, {str(it): it for it in range(20_000)})  # Its manifest takes several.
    requests = itertools.count()

    def replace_once(data):
        if data.startswith(b"GET ") and next(requests) == moment:
            settings = object_store.client_settings(server.endpoint)
            code = "import torchcairn as tc; tc.save(sys.argv[1], {'a': 1})"
            run_python(code, url, env=object_store.environment_with(settings))

    relay.watch = replace_once
    try:
        assert tc.load(url) == {"a": 1}
    except tc.ReplacedError:
        assert moment == 2
