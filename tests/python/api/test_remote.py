"""Checkpoints in S3, against a real server."""

import itertools
import logging
import os
import shutil
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import object_store
import torchcairn as tc
from abilities import REMOTE_DRIVER, needs_remote_driver
from cpp_peer import PEER, run_peer
from helpers import assert_same, run_python, small_model, train
from node_jobs import Rank
from object_store import ACCESS_KEY, BUCKET, SECRET_KEY, Relay, Server
from ranks import run_ranks

PACKAGE = Path(tc.__file__).parent
DRIVER = "libtorchcairn_remote.so"
MIB = 1 << 20

pytestmark = [
    pytest.mark.skipif(object_store.MINIO is None, reason="minio is not on PATH"),
    needs_remote_driver,
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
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
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def url(prefix):
    return f"s3://{BUCKET}/{prefix}"


def weights(mebibytes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.rand(mebibytes * 256, 1024, generator=generator), "seed": seed}


def after_bytes(count, action):
    """A watch that calls `action` for everything past the first `count` bytes."""
    sent = 0

    def watch(data):
        nonlocal sent
        sent += len(data)
        return sent > count and action()

    return watch


def test_training_resumes_from_a_url(url):
    model, resumed = small_model(), small_model(seed=1)
    optimizer, resumed_optimizer = (torch.optim.Adam(m.parameters()) for m in (model, resumed))
    train(model, optimizer, range(3))
    tc.save(url, [model, optimizer], metadata={"step": 3}, assets={"notes/a b+c.txt": b"text"})
    tc.verify(url + "/")
    tc.restore(url, [resumed, resumed_optimizer])
    train(model, optimizer, range(3, 5))
    train(resumed, resumed_optimizer, range(3, 5))
    assert_same(resumed.state_dict(), model.state_dict())
    assert tc.inspect(url).metadata == {"step": 3}
    assert tc.load_asset(url, "notes/a b+c.txt") == b"text"


def test_a_replaced_save_leaves_nothing_behind(server, prefix, url):
    tc.save(url, weights(1), assets={"deep/er/file": b"old"})
    old = set(server.keys(prefix))
    tc.save_async(url, weights(1, seed=1)).wait()
    assert_same(tc.load(url), weights(1, seed=1))
    assert old & set(server.keys(prefix)) == {f"{prefix}/manifest.pb"}
    assert not [key for key in server.keys(prefix) if "assets" in key]


def test_downloaded_objects_are_a_checkpoint_and_hold_no_credentials(server, prefix, url, tmp_path):
    tc.save(url, weights(24), threads=1)
    for key in server.keys(prefix):
        contents = server.request("GET", key)
        assert ACCESS_KEY.encode() not in contents
        assert SECRET_KEY.encode() not in contents
        (tmp_path / Path(key).name).write_bytes(contents)
    assert_same(tc.load(tmp_path), weights(24))


def test_other_objects_are_not_overwritten(server, prefix, url):
    server.request("PUT", f"{prefix}/thesis.tex", body=b"years of work")
    with pytest.raises(tc.AlreadyExistsError, match="thesis"):
        tc.save(url, weights(1))
    assert server.keys(prefix) == [f"{prefix}/thesis.tex"]


def test_two_ranks_save_rows_and_restore_columns(url, tmp_path):
    code = """
        import torch, torch.distributed as dist, torchcairn as tc
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        url, store, rank = sys.argv[1:]
        dist.init_process_group("gloo", init_method="file://" + store, rank=int(rank), world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        whole = torch.arange(1001 * 600.0).view(1001, 600)
        tc.save(url, {"w": distribute_tensor(whole, mesh, [Shard(0)])})
        columns = distribute_tensor(torch.zeros_like(whole), mesh, [Shard(1)])
        tc.restore(url, {"w": columns})
        assert torch.equal(columns.to_local(), whole.chunk(2, dim=1)[int(rank)])
        dist.barrier()
        dist.destroy_process_group()
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda r: run_python(code, url, tmp_path / "s", r, env=environment), [0, 1]))
    assert_same(tc.load(url)["w"], torch.arange(1001 * 600.0).view(1001, 600))


def test_a_manager_prunes_steps_with_their_directories(server, prefix, url):
    state = {"w": torch.zeros(3)}
    with tc.Manager(url, state, keep_last=2, keep_best=1, metric="loss") as manager:
        for step, loss in enumerate([3.0, 1.0, 4.0, 5.0, 6.0]):
            state["w"].fill_(step)
            manager.save(step, metrics={"loss": loss})
    assert {key.split("/")[1] for key in server.keys(prefix)} - {""} == {"1", "3", "4"}
    state["w"].zero_()
    with tc.Manager(url, state, metric="loss") as manager:
        assert manager.restore() == 4
        assert (manager.steps(), manager.best_step()) == ([1, 3, 4], 1)
        assert manager.path(1) == f"{url}/1"
    assert state["w"].tolist() == [4, 4, 4]


def test_simultaneous_commits_may_both_land_and_neither_is_deleted(relay, server, url):
    """The rival commits just as this writer's manifest is on its way."""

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
    assert manager.steps() == [10, 20, 21]


def test_a_long_run_is_pruned_over_several_connections(relay, server, prefix, url):
    with tc.Manager(url, {"w": torch.zeros(3)}) as manager:
        for step in range(20):
            manager.save(step)
    connections = set()  # The relay has a thread for each.
    relay.watch = lambda data: data.startswith(b"DELETE") and connections.add(threading.get_ident())
    with tc.Manager(url, {}, keep_last=1) as manager:
        manager.save(20)
    assert {key.split("/")[1] for key in server.keys(prefix)} - {""} == {"20"}
    assert len(connections) > 2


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


def test_a_new_manager_spares_the_assets_of_a_save_under_way(server, prefix, url):
    tc.save(f"{url}/1", {}, assets={"config": b"{}"})
    server.request("DELETE", f"{prefix}/1/manifest.pb")
    written = server.keys(prefix)
    assert any("config" in key for key in written)
    tc.Manager(url, {}).close()
    assert server.keys(prefix) == written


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


def test_small_tensors_are_read_in_few_requests(relay, url):
    state = {str(i): torch.full([1024], i, dtype=torch.float32) for i in range(2000)}
    tc.save(url, state)
    requests = []
    relay.watch = requests.append
    assert_same(tc.load(url), state)
    assert len(requests) < 16


@pytest.mark.parametrize("shape", [(3 * MIB,), (3 * 1024, 1024), (3001, 1001), (5001, 1001)])
def test_the_budget_does_not_shorten_reads_that_need_no_buffer(relay, url, shape):
    saved, live = torch.rand(shape), torch.zeros(shape)
    tc.save(url, saved, threads=1)
    requests = []
    relay.watch = requests.append
    tc.restore(url, live, memory_budget=MIB)
    assert torch.equal(live, saved)
    # Longer ranges of the last would split chunks, whose other halves do need a buffer.
    assert (len(requests) < 16) == (shape != (5001, 1001))


def test_a_manifest_replaced_between_two_requests_is_not_damage(server, relay, prefix, url):
    tc.save(url, {"a": 1})
    tc.save(url + "-next", {"a": 1, "longer": 2})
    key, reads = f"{prefix}/manifest.pb", itertools.count()

    def replace_before_first_read(data):
        if data.startswith(f"GET /{BUCKET}/{key} ".encode()) and next(reads) == 0:
            server.request("PUT", key, body=server.request("GET", f"{prefix}-next/manifest.pb"))

    relay.watch = replace_before_first_read
    assert tc.load(url) == {"a": 1, "longer": 2}


@pytest.mark.parametrize("mebibytes", [32, 64])
def test_a_save_and_a_restore_stay_within_the_memory_budget(url, mebibytes):
    code = """
        import re, torch, torchcairn as tc
        from pathlib import Path

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        def growth(work):
            Path("/proc/self/clear_refs").write_text("5")
            before = peak()
            work()
            return (peak() - before) // 1024

        tc.save(sys.argv[1], torch.ones(1))
        state, budget = torch.ones(8192, 8192), int(sys.argv[2]) << 20
        print(growth(lambda: tc.save(sys.argv[1], state, memory_budget=budget)))
        print(growth(lambda: tc.restore(sys.argv[1], state, memory_budget=budget)))
    """
    assert max(map(int, run_python(code, url, mebibytes).stdout.split())) <= mebibytes + 8


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials(url, name, monkeypatch, caplog, capfd):
    tc.save(url, weights(1))
    monkeypatch.setenv(name, "not-the-right-one")
    caplog.set_level(logging.INFO)
    for attempt in tc.load, lambda url: tc.save(url, {}), lambda url: tc.Manager(url, {}):
        with pytest.raises(tc.StorageError, match=f"{url}.*Check the credentials") as failure:
            attempt(url)
        shown = str(failure.value) + caplog.text + "".join(capfd.readouterr())
        assert not any(secret in shown for secret in ("not-the-right", ACCESS_KEY, SECRET_KEY))


def test_credentials_come_from_a_profile(url, tmp_path):
    file = tmp_path / "credentials"
    file.write_text(f"[lab]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n")
    environment = os.environ | {"AWS_SHARED_CREDENTIALS_FILE": str(file), "AWS_PROFILE": "lab"}
    del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
    run_python("import torchcairn as tc; tc.save(sys.argv[1], [7])", url, env=environment)
    assert tc.load(url) == [7]


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not on PATH")
def test_a_certificate_is_checked(url, tmp_path, monkeypatch):
    (tmp_path / "certs").mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path / "certs", check=True, capture_output=True)
    with Server(tmp_path) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint)
        with pytest.raises(tc.StorageError, match="AWS_CA_BUNDLE"):
            tc.save(url, {})
        monkeypatch.setenv("AWS_CA_BUNDLE", str(secure.certificate))
        tc.save(url, weights(12), threads=1)
        assert_same(tc.load(url), weights(12))


def test_a_missing_bucket_is_no_fresh_start(url):
    absent = "s3://no-such-bucket/run"
    for attempt in tc.load, lambda url: tc.save(url, {}), lambda url: tc.Manager(url, {}):
        with pytest.raises(tc.StorageError, match="bucket 's3://no-such-bucket' does not exist"):
            attempt(absent)
    with pytest.raises(tc.NotFoundError, match=url):
        tc.load(url)


@pytest.mark.parametrize(
    "bad",
    [
        f"s3://user:hunter2@{BUCKET}/run",
        f"s3://user:hunter2/more@{BUCKET}/run",
        f"s3://{BUCKET}/run?secret_key=hunter2",
        "s3:///hunter2",
        "hdfs://user:hunter2@127.0.0.1/run",
    ],
)
def test_a_url_with_credentials_is_refused_and_not_repeated(bad):
    with pytest.raises(tc.InvalidArgumentError, match="come from the environment") as failure:
        tc.save(bad, {})
    assert "hunter2" not in str(failure.value)


def test_a_url_that_pathlib_collapsed_is_not_a_local_path(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tc.InvalidArgumentError, match="as a string"):
        tc.save(Path(url), {})
    assert list(tmp_path.iterdir()) == []


def test_without_the_driver_the_error_says_what_to_install(url, tmp_path, monkeypatch):
    shutil.copytree(PACKAGE, tmp_path / "torchcairn", ignore=shutil.ignore_patterns(DRIVER))
    monkeypatch.delenv("TORCHCAIRN_REMOTE_PATH", raising=False)
    code = "sys.modules['torchcairn_remote'] = None\n"
    code += "import torchcairn as tc; tc.save('local', {}); tc.save(sys.argv[1], {})"
    errors = run_python(code, url, cwd=tmp_path, check=False).stderr
    assert "StorageError: 's3://' needs Arrow" in errors
    assert "pip install pyarrow" in errors
    tc.verify(tmp_path / "local")


@pytest.mark.parametrize(("place", "is_same_version"), [(".", True), ("far", True), (".", False)])
def test_the_companions_driver_is_used_if_it_is_of_this_version(
    place, is_same_version, url, tmp_path, monkeypatch
):
    monkeypatch.delenv("TORCHCAIRN_REMOTE_PATH", raising=False)
    shutil.copytree(PACKAGE, tmp_path / "torchcairn", ignore=shutil.ignore_patterns(DRIVER))
    driver = Path(
        shutil.copytree(REMOTE_DRIVER.parent, tmp_path / place / "torchcairn_remote/lib"), DRIVER
    )
    if not is_same_version:
        ours = f"{tc.__version__}+".encode()
        driver.write_bytes(driver.read_bytes().replace(ours, b"9" + ours[1:]))
    code = "sys.path.insert(0, sys.argv[2]); import torchcairn as tc; tc.save(sys.argv[1], [1])"
    errors = run_python(code, url, tmp_path / place, cwd=tmp_path, check=is_same_version).stderr
    if is_same_version:
        assert tc.load(url) == [1]
    else:
        assert "belongs to another torchcairn" in errors
        assert f'pip install "torchcairn[remote]=={tc.__version__}"' in errors


def test_a_process_forks_and_exits_with_a_save_under_way(url):
    code = """
        import os, torch, torchcairn as tc

        tc.save(sys.argv[1] + "/first", [1])
        if (child := os.fork()) == 0:
            tc.save(sys.argv[1] + "/child", tc.load(sys.argv[1] + "/first"))
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        tc.save_async(sys.argv[1] + "/last", torch.ones(4 << 20))
    """
    run_python(code, url)
    assert tc.load(url + "/child") == [1]
    assert_same(tc.load(url + "/last"), torch.ones(4 << 20))


@pytest.mark.skipif(not PEER.exists(), reason="there is no checkout")
def test_a_cpp_program_exits_with_a_save_under_way(url):
    run_peer("save-and-leave", url)
    assert_same(tc.load(url), torch.ones(8 << 20))


def test_the_ops_take_urls(url):
    torch.ops.torchcairn.save_tensors(url, ["a"], [torch.arange(3)])
    assert_same(torch.ops.torchcairn.load_tensors(url, ["a"]), [torch.arange(3)])


@pytest.mark.parametrize("kind", ["torchcairn", "safetensors", "tf"])
def test_convert_reads_and_writes_urls(url, kind):
    state = {"w": weights(1)["w"]}
    tc.save(f"{url}/from", state)
    tc.convert(f"{url}/from", f"{url}/to", to=kind)
    assert_same(tc.load(f"{url}/to"), state)


def test_the_command_loads_the_driver_and_tells_its_errors_apart(server, prefix, url):
    def command(*arguments):
        program = PACKAGE / "bin" / "torchcairn"
        return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)

    with tc.Manager(url, {"weight": torch.ones(3)}) as manager:
        manager.save(5)
    # A step without a manifest is passed over only if the driver's NotFoundError is caught as one.
    server.request("PUT", f"{prefix}/7/other", body=b"")
    verified = command("verify", url)
    assert (verified.returncode, verified.stderr) == (0, "")
    assert "weight" in command("show", f"{url}/5").stdout
    assert "is not a checkpoint" in command("show", f"{url}/7").stderr
    assert "does not exist" in command("ls", "s3://no-such-bucket").stderr


def test_a_long_run_opens_in_few_requests(server, relay, prefix, url):
    """TORCHCAIRN_STEPS sets its length, and -s shows the counts."""
    count, state = int(os.environ.get("TORCHCAIRN_STEPS", "41")), {"w": torch.ones(2)}
    with tc.Manager(url, state, background=False) as manager:
        for step in range(count):
            manager.save(step)
    requests = []
    relay.watch = lambda data: requests.extend([data] * data.count(b" HTTP/1.1\r\n"))

    manager = tc.Manager(url, state)
    opening = len(requests)
    assert manager.latest_step() == count - 1
    print(f"open: {opening} requests, latest_step: {len(requests) - opening}")
    assert 0 < opening <= 20
    assert len(requests) - opening <= 5

    # Another writer rolls the run back, and the index is then stale or damaged.
    index = server.request("GET", f"{prefix}/steps.index")
    with tc.Manager(url, state, background=False) as other:
        other.restore(2)
        other.save(3)
    assert manager.steps() == [0, 1, 2, 3]
    for contents in (index, index[:-1]):
        server.request("PUT", f"{prefix}/steps.index", body=contents)
        assert tc.Manager(url, state).steps() == [0, 1, 2, 3]


def go_on_with_nodes(_rank, folder, nodes, url, settings, steps):
    os.environ.clear()
    os.environ.update(settings)
    rank = Rank(folder, nodes, main=url, assets={"a/b.txt": b"x"}, keep_last=1)
    restored = rank.restore()
    rank.save(*steps)
    rank.manager.wait()
    return restored


def test_a_run_in_a_bucket_with_its_newest_steps_on_nodes(tmp_path, url):
    def life(nodes, steps):
        return run_ranks(2, go_on_with_nodes, tmp_path, nodes, url, dict(os.environ), steps)

    assert life("ab", [100, 200, 201]) == [None, None]
    assert life("cb", []) == [201, 201]
    assert life("xy", []) == [200, 200]
    assert tc.Manager(url, {}, read_only=True).steps() == [200]
    tc.verify(f"{url}/200")
