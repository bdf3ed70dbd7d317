"""Four nodes with and without a node directory, before a bucket that moves 100 MB/s.

Each node is a network namespace with one rank and a directory in /dev/shm. The bucket is a MinIO
server in a fifth. Times are the slowest rank's, and medians of interleaved rounds. Exits with 1 if
a target is missed.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import network
import torchcairn as tc

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python/support"))
import object_store

NODES = 4
TENSORS = 48
SAVES = 4
# The least that the time without the nodes, divided by that with them, should be.
TARGETS = {"stall": 1 / 1.1, "interval": 5, "restore": 10, "restore on 3 nodes": 5}


def slowest(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def run_rank(job: dict[str, str], rank: int, size: int) -> dict[str, float]:
    store = dist.PrefixStore(job["name"], dist.TCPStore(network.HUB, int(job["port"])))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    torch.set_num_threads(1)
    shape = 1200, int(job["megabytes"]) * 10**6 // 4 // TENSORS // 1200
    shards = [torch.ones(shape[0] // size, shape[1]) for _ in range(TENSORS)]
    state = [tc.Sharded(it, shape, [((rank * len(it), 0), it.shape)]) for it in shards]
    tier = {"node_directory": job["node"], "persist_every": 1000} if job["node"] else {}
    with tc.Manager(job["url"], state, keep_last=1, **tier) as manager:
        if job["task"] != "save":
            seconds = slowest(manager.restore)
            assert all(shard.eq(SAVES).all() for shard in shards)
            return {job["task"]: seconds}
        stalls, intervals = [], []
        for step in range(1, SAVES + 1):
            for shard in shards:
                shard.fill_(step)
            stalls.append(slowest(lambda: manager.save(step)))  # noqa: B023 - It runs at once.
            intervals.append(stalls[-1] + slowest(manager.wait))
        return {
            "stall": statistics.median(stalls[1:]),
            "interval": statistics.median(intervals[1:]),
        }


def run_job(
    hosts: dict[int, tuple[str, ...]], nodes: Path | None, **job: object
) -> dict[str, float]:
    job["name"] = str(time.time())
    ranks = [
        subprocess.Popen(
            [
                *(*prefix, sys.executable, __file__, "--rank"),
                json.dumps([job | {"node": nodes and f"{nodes}/{node}"}, rank, len(hosts)]),
            ],
            stdout=subprocess.PIPE,
        )
        for rank, (node, prefix) in enumerate(hosts.items())
    ]
    printed = [rank.communicate()[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks)
    return dict(json.loads(printed[0]))


def measure(
    arguments: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[tuple[str, bool], list[float]]:
    hosts = {node: stack.enter_context(network.host(node, arguments.link)) for node in range(NODES)}
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    far = stack.enter_context(network.host(NODES, 100))
    server = stack.enter_context(object_store.Server(folder, network.address_of(NODES), far))
    environment = object_store.environment_with(object_store.client_settings(server.endpoint))
    os.environ.clear()
    os.environ.update(
        environment, GLOO_SOCKET_IFNAME=network.INTERFACE, TORCH_CPP_LOG_LEVEL="ERROR"
    )
    store = dist.TCPStore(network.HUB, 0, is_master=True, wait_for_workers=False)

    times = defaultdict(list)
    for number in range(2 * arguments.rounds):
        has_nodes = number % 2 == 1
        nodes = folder / f"nodes{number}" if has_nodes else None
        url = f"s3://{object_store.BUCKET}/{number}"
        job = {"url": url, "port": store.port, "megabytes": arguments.megabytes}
        found = run_job(hosts, nodes, task="save", **job)
        found |= run_job(hosts, nodes, task="restore", **job)
        found |= run_job({n: hosts[n] for n in (0, 2, 3)}, nodes, task="restore on 3 nodes", **job)
        for name, seconds in found.items():
            times[name, has_nodes].append(seconds)
        if nodes:
            shutil.rmtree(nodes)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=600, help="the size of the state")
    parser.add_argument("--link", type=int, default=1250, help="MB/s to and from each node")
    parser.add_argument("--rank", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        print(json.dumps(run_rank(*arguments.rank)))
        return 0

    network.enter_own_network()
    with contextlib.ExitStack() as stack:
        times = measure(arguments, stack)
    print(f"{'seconds':<20}{'bucket':>8}{'nodes':>8}{'ratio':>8}")
    is_met = True
    for name, least in TARGETS.items():
        alone, tiered = (statistics.median(times[name, it]) for it in (False, True))
        print(f"{name:<20}{alone:8.3f}{tiered:8.3f}{alone / tiered:8.2f}")
        is_met &= alone / tiered >= least
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
