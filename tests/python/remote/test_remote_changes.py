"""Only what has changed goes to a bucket, and comes from it."""

import pytest

import torchcairn as tc
from drifting import DriftingRun, new_model
from gateway import error
from helpers import assert_same

WIDTH = 1024
WEIGHTS = sum(it.nbytes for it in new_model(width=WIDTH).parameters())


def bytes_moved(gateway, work):
    sizes = []

    def count(request):
        reply = request.forward()
        sizes.append(len(request.body) + len(reply.body))
        return reply

    gateway.rule = count
    work()
    return sum(sizes)


def mostly_frozen(url, **options):
    model = new_model(width=WIDTH).requires_grad_(False)
    model[1].bias.requires_grad_(True)
    manager = tc.Manager(url, {"model": model}, reuse=True, keep_last=1, **options)

    def save(step):
        model[1].bias.data += 1
        manager.save(step)
        manager.wait()

    save(1)
    return model, save


@pytest.mark.parametrize("way", ["directly", "through a node", "with deltas"])
def test_the_server_copies_unchanged_files(gateway, url, tmp_path, way):
    options = {"node_directory": tmp_path} if way == "through a node" else {}
    model, save = mostly_frozen(url, deltas=way == "with deltas", **options)
    for step in (2, 3):
        assert bytes_moved(gateway, lambda step=step: save(step)) < 0.03 * WEIGHTS
    assert_same(dict(tc.load(url)["model"]), model.state_dict())


@pytest.mark.parametrize("answer", [error(501, "NotImplemented"), error(403, "AccessDenied")])
def test_files_are_written_where_the_server_does_not_copy(gateway, url, answer):
    model, save = mostly_frozen(url)
    gateway.rule = lambda it: answer if "x-amz-copy-source" in it.headers else it.forward()
    save(2)
    assert_same(dict(tc.load(url)["model"]), model.state_dict())


def overwrite_a_file(server, step):
    key = max((it for it in server.keys(step) if it.endswith("-0.safetensors")), key=len)
    contents = bytearray(server.request("GET", key))
    contents[len(contents) // 2] ^= 1
    server.request("PUT", key, body=bytes(contents))


def test_a_file_that_was_written_to_is_not_copied(server, prefix, url):
    model, save = mostly_frozen(url)
    overwrite_a_file(server, f"{prefix}/1/")
    save(2)
    assert_same(dict(tc.load(url)["model"]), model.state_dict())


def test_only_deltas_travel_and_a_new_reader_makes_few_requests(gateway, url):
    trainer = DriftingRun(url, new_model(width=WIDTH), keep_last=8).save(1, 2)
    follower = tc.Follower(url, new_model(seed=1, width=WIDTH), poll_seconds=None)
    for step in range(3, 13):
        assert bytes_moved(gateway, lambda step=step: trainer.save(step)) < 0.02 * WEIGHTS
        assert bytes_moved(gateway, follower.refresh) < 0.02 * WEIGHTS
    with follower.lease() as (model, _):
        assert_same(model.state_dict(), trainer.saved[12])

    live = new_model(width=WIDTH).float()
    assert bytes_moved(gateway, lambda: tc.restore(url, {"model": live}, cast=True)) < 1.2 * WEIGHTS
    assert_same(live.bfloat16().state_dict(), trainer.saved[12])
    assert gateway.count(lambda: tc.load(f"{url}/12")) <= 10 * 11


def test_the_writer_notices_a_base_that_was_written_to(server, prefix, url):
    trainer = DriftingRun(url).save(1, 2, 3, 4)
    overwrite_a_file(server, f"{prefix}/2/")
    with pytest.raises(tc.CorruptionError, match=f"{url}/2/"):
        tc.load(url)
    trainer.save(5)
    assert_same(dict(tc.load(url)["model"]), trainer.saved[5])
