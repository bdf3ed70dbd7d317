"""Saving to and restoring from S3, against bare HTTP and other clients.

All take turns on one MinIO server on loopback. Then torchcairn and bare HTTP go through a slow
link. Exits with 1 if torchcairn misses a target.
"""

import argparse
import contextlib
import copy
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch

import object_store
import s3_clients
import slow_link
import torchcairn as tc
from harness import gpt2_with_moments
from object_store import BUCKET, Server
from s3_clients import Transfers

OURS, BARE = "torchcairn", "bare HTTP"
SHARE_OF_BARE, SHARE_OF_PEERS, SHARE_OF_LINK = 0.85, 1.0, 0.95


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and this process's processor seconds."""
    os.sync()
    start, processor = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - start, time.process_time() - processor


def rates_of(clients: dict[str, Transfers], size: int, rounds: int) -> list[dict[str, float]]:
    """Prints the medians, and returns the bytes per second up and down."""
    rates = []
    for index, direction in enumerate(["up", "down"]):
        works = {name: work for name, both in clients.items() if (work := both[index])}
        times = [{name: timed(work) for name, work in works.items()} for _ in range(rounds)]
        rates.append(
            {name: size / statistics.median(it[name][0] for it in times) for name in works}
        )
        for name, rate in rates[-1].items():
            processor = statistics.median(it[name][1] for it in times) / size * 1e9
            print(
                f"{direction:<5}{name:<17}{rate / 1e6:6.0f} MB/s {processor:5.2f} processor s/GB"
                f"   torchcairn: {rates[-1][OURS] / rate:.2f}x",
                flush=True,
            )
    return rates


@contextlib.contextmanager
def through_slow_link(server: Server) -> Iterator[Server]:
    far = copy.copy(server)
    with slow_link.before(server.port) as far.port:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{far.port}"
        yield far


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--link-rounds", type=int, default=1)
    parser.add_argument("--without-peers", action="store_true")
    parser.add_argument("--directory", help="where the server keeps its data")
    arguments = parser.parse_args()
    state = gpt2_with_moments()
    memory = torch.cat([tensor.flatten() for tensor in state.values()])
    shares = [share.numpy().data.cast("B") for share in memory.chunk(s3_clients.THREADS)]
    url = f"s3://{BUCKET}/cairn"
    ours: Transfers = lambda: tc.save(url, state), lambda: tc.restore(url, state)
    print(f"{memory.nbytes / 1e9:.2f} GB in {len(state)} tensors, medians of {arguments.rounds}")
    with tempfile.TemporaryDirectory(dir=arguments.directory) as data, Server(data) as server:
        environment = object_store.environment_with(object_store.client_settings(server.endpoint))
        os.environ.clear()
        os.environ.update(environment)
        clients = {OURS: ours, BARE: s3_clients.bare_http(server, shares)}
        if not arguments.without_peers:
            clients["obstore"] = s3_clients.with_obstore(server, shares)
            clients["s3torchconnector"] = s3_clients.with_connector(server, shares)
            clients["Run:ai streamer"] = s3_clients.with_streamer(server, state)
        is_met = all(
            rates[OURS] >= rate * (SHARE_OF_BARE if name == BARE else SHARE_OF_PEERS)
            for rates in rates_of(clients, memory.nbytes, arguments.rounds)
            for name, rate in rates.items()
        )
        if arguments.link_rounds:
            print("Through a link of 100 MB/s, with 30 ms for a round trip")
            with through_slow_link(server) as far:
                clients = {OURS: ours, BARE: s3_clients.bare_http(far, shares)}
                for rates in rates_of(clients, memory.nbytes, arguments.link_rounds):
                    is_met &= rates[OURS] >= SHARE_OF_LINK * slow_link.BYTES_PER_SECOND
    assert torch.equal(memory, torch.cat([tensor.flatten() for tensor in state.values()]))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
