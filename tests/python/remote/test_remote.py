"""Checkpoints in S3."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torchcairn as tc
from command import PROGRAM
from cpp_peer import run_peer
from helpers import assert_same, run_python, small_model, train, weights
from node_jobs import Rank
from object_store import ACCESS_KEY, SECRET_KEY
from ranks import run_ranks

MIB = 1 << 20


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


def test_a_long_run_is_pruned_over_several_connections(relay, server, prefix, url):
    with tc.Manager(url, {"w": torch.zeros(3)}) as manager:
        for step in range(20):
            manager.save(step)
    connections = set()  # The relay has a thread for each.
    relay.watch = lambda data: b"?delete" in data[:100] and connections.add(threading.get_ident())
    with tc.Manager(url, {}, keep_last=1) as manager:
        manager.save(20)
    assert {key.split("/")[1] for key in server.keys(prefix)} - {""} == {"20"}
    assert len(connections) > 2


def test_a_saved_step_gets_assets_and_metadata(url):
    with tc.Manager(url, {"weight": torch.ones(3)}) as manager:
        manager.save(1, metadata={"epoch": 1}, assets={"config": b"{}"})
        manager.save(1, force=True, metadata={"is_final": True}, assets={"report": b"good"})
    assert tc.inspect(url).metadata == {"epoch": 1, "is_final": True}
    assert [tc.load_asset(url, it) for it in ("config", "report")] == [b"{}", b"good"]
    tc.verify(url)


def test_a_new_manager_spares_a_copy_that_is_arriving(server, prefix, url):
    tc.save(f"{url}/1", {}, assets={"config": b"{}"})
    for key in server.keys(prefix):
        if key.endswith(".pb"):
            server.request("DELETE", key)
    written = server.keys(prefix)
    assert any("config" in key for key in written)
    with pytest.raises(tc.AlreadyExistsError, match="has data but no manifest"):
        tc.Manager(url, {}).restore()
    with tc.Manager(url, {}, resume=False) as manager:
        manager.save(2)
    assert server.keys(f"{prefix}/1") == written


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
        return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, check=False)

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
