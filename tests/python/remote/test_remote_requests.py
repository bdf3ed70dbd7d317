"""What S3 is asked, how often, and what is made of its answers."""

import os
import shutil
import threading

import pytest
import torch

import torchcairn as tc
from gateway import Reply, error
from helpers import assert_same, run_python, weights


@pytest.mark.parametrize("other_files", [0, 2100])
@pytest.mark.parametrize("step", ["latest", "best"])
def test_an_idle_follower_makes_two_requests_and_misses_no_change(
    gateway, prefix, url, step, other_files
):
    model = torch.nn.Linear(2, 2)
    manager = tc.Manager(url, {"model": model}, metric="loss", background=False)

    def save(number, loss):
        model.bias.data.fill_(loss)
        manager.save(number, metrics={"loss": loss})

    def served():
        follower.refresh()
        assert gateway.count(follower.refresh) <= 2
        with follower.lease() as (leased, _):
            return leased.bias[0].item()

    for number in range(1, 15):
        save(number, 100 - number)
    # So that the run no longer fits in two listings.
    padding = [f"{prefix}/notes/{it}" for it in range(other_files)]
    gateway.rule = lambda request: with_keys(request, padding)
    follower = tc.Follower(url, torch.nn.Linear(2, 2), step=step, poll_seconds=None)
    assert served() == 86
    save(15, 50)
    assert served() == 50
    model.bias.data.fill_(40)
    manager.save(16)
    assert served() == (40 if step == "latest" else 50)
    manager.save(16, metrics={"loss": 40})
    assert served() == 40
    manager.restore(3)
    save(4, 30)
    assert served() == 30
    save(5, 20)
    assert served() == 20


def with_keys(request, keys):
    reply = request.forward()
    if "list-type" in request.query and "delimiter" not in request.query:
        more = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys).encode()
        reply.body = reply.body.replace(b"</ListBucketResult>", more + b"</ListBucketResult>")
    return reply


def test_a_save_makes_no_more_requests_as_the_run_grows(gateway, url):
    with tc.Manager(url, {"w": torch.ones(2)}, background=False) as manager:
        counts = [gateway.count(lambda it=step: manager.save(it)) for step in range(48)]
    assert max(counts[-10:]) == max(counts[18:22]) <= max(counts[3:6]) + 3  # For the index.
    assert max(counts) <= 30


def test_pruning_deletes_in_batches_and_puts_no_markers(gateway, server, prefix, url):
    assets = {f"{it}.txt": b"x" for it in range(40)}
    with tc.Manager(url, weights(1), keep_last=1, assets=assets, background=False) as manager:
        manager.save(1)
        manager.save(2)
    assert sum(it.method in {"DELETE", "POST"} for it in gateway.requests) < 10
    assert not [it for it in gateway.requests if it.method == "PUT" and it.key.endswith("/")]
    assert all(key.startswith(f"{prefix}/2/") for key in server.keys(prefix))


def test_a_server_without_batches_is_pruned_too(gateway, server, prefix, url):
    gateway.rule = lambda it: error(501, "NotImplemented") if "delete" in it.query else it.forward()
    with tc.Manager(url, weights(1), keep_last=1, background=False) as manager:
        for step in range(3):
            manager.save(step)
    assert all(key.startswith(f"{prefix}/2/") for key in server.keys(prefix))
    assert sum("delete" in it.query for it in gateway.requests) == 1


def test_a_run_with_markers_and_no_receipts_goes_on_and_can_be_taken_home(
    server, prefix, url, tmp_path
):
    state = {"w": torch.zeros(3)}
    with tc.Manager(tmp_path / "run", state) as manager:
        for step in (1, 2, 3):
            state["w"].fill_(step)
            manager.save(step)
        manager.restore(1)
        manager.save(2)
    for path in (tmp_path / "run").rglob("*"):
        key = f"{prefix}/{path.relative_to(tmp_path / 'run')}"
        server.request(
            "PUT", key + "/" * path.is_dir(), body=path.read_bytes() if path.is_file() else b""
        )
    with tc.Manager(url, state, keep_last=1) as manager:
        assert (manager.restore(), state["w"][0]) == (2, 1)
        manager.save(2, metrics={"loss": 1})
        state["w"].fill_(7)
        manager.save(7)
    assert {key.split("/")[1] for key in server.keys(prefix) if key.count("/") > 1} == {"7"}

    shutil.rmtree(tmp_path / "run")
    for key in server.keys(prefix):
        (file := tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(server.request("GET", key))
    with tc.Manager(tmp_path / prefix, state := {"w": torch.zeros(3)}, keep_last=1) as manager:
        assert (manager.restore(), state["w"][0]) == (7, 7)
        manager.save(8)
    assert [it.name for it in (tmp_path / prefix).iterdir() if it.is_dir()] == ["8"]


def test_a_listing_is_followed_over_its_pages(gateway, url):
    def in_small_pages(request):
        request.target = request.target.replace("max-keys=1000", "max-keys=2")
        request.is_altered = "list-type" in request.query
        return request.forward()

    gateway.rule = in_small_pages
    with tc.Manager(url, {"w": torch.ones(2)}, background=False) as manager:
        for step in range(5):
            manager.save(step)
    assert tc.Manager(url, {}, read_only=True).steps() == list(range(5))
    assert any("continuation-token" in it.query for it in gateway.requests)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, b"<html><body>Please log in</body></html>"),
        Reply(200),
        Reply(404, b"<html>No such route</html>"),
        Reply(200, b"<ListBucketResult><Contents><Key>"),
        error(503, "SlowDown"),
        None,
    ],
)
@pytest.mark.parametrize("broken", ["listings", "files"])
def test_no_answer_but_the_stores_own_means_an_empty_run(gateway, url, reply, broken):
    with tc.Manager(url, state := {"w": torch.ones(2)}) as manager:
        manager.save(1)
    gateway.rule = lambda it: (
        reply
        if it.method == "GET" and ("list-type" in it.query) == (broken == "listings")
        else it.forward()
    )
    with pytest.raises(tc.StorageError, match=url):
        tc.Manager(url, state).restore()


def test_a_page_in_answer_to_everything_is_no_checkpoint(gateway, url):
    gateway.rule = lambda _: Reply(200, b"<html>Please log in</html>")
    with pytest.raises(tc.StorageError, match="not that of an S3 server"):
        tc.Manager(url, {})


def test_ctrl_c_ends_a_save_whose_upload_stalls(gateway, url):
    code = """
        import os, signal, threading, torch, torchcairn as tc

        threading.Thread(target=lambda: (input(), os.kill(os.getpid(), signal.SIGINT))).start()
        tc.save(sys.argv[1], torch.ones(9))
    """
    reading, writing = os.pipe()
    uploads, has_ended = [], threading.Event()

    def stall(request):
        if not request.key.endswith(".safetensors") or request.method != "PUT":
            return request.forward()
        uploads.append(request)
        os.write(writing, b"\n")
        return None if has_ended.wait(30) else uploads.append("it was waited for")

    gateway.rule = stall
    errors = run_python(code, url, stdin=reading, check=False).stderr
    has_ended.set()
    assert "KeyboardInterrupt" in errors
    assert len(uploads) == 1


@pytest.mark.parametrize("reply", [error(403, "AccessDenied"), error(200, "InternalError")])
def test_an_upload_that_fails_at_its_end_is_aborted(gateway, server, prefix, url, reply):
    gateway.rule = lambda it: (
        reply if it.method == "POST" and "uploadId" in it.query else it.forward()
    )
    with pytest.raises(tc.StorageError, match="cannot write"):
        tc.save(url, weights(12), threads=1)
    assert not [key for key in server.unfinished_uploads() if key.startswith(prefix)]
    assert server.keys(prefix) == []


@pytest.mark.parametrize("mebibytes", [1, 12])
def test_bytes_that_change_on_the_way_are_sent_again(gateway, url, mebibytes):
    damaged = set()

    def damage_once(request):
        if request.method == "PUT" and request.body and request.target not in damaged:
            damaged.add(request.target)
            request.body = request.body[:-1] + bytes([request.body[-1] ^ 1])
        return request.forward()

    gateway.rule = damage_once
    tc.save(url, weights(mebibytes), threads=1)
    assert_same(tc.load(url), weights(mebibytes))


def test_checksums_can_be_left_out(gateway, url, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    tc.save(url, weights(12), threads=1)
    assert not [name for it in gateway.requests for name in it.headers if "checksum" in name]
    tc.verify(url)
