"""Saving to and restoring from S3, against a plain parallel upload and download.

All go to one MinIO server on loopback. In a plain transfer each of 8 threads moves an eighth of the
bytes, straight from or into memory: over bare HTTP, and through the AWS SDK if pyarrow is there.
Exits with 1 if torchcairn reaches less than 0.8 of any of them.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import torchcairn as tc
from harness import gpt2_with_moments

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python/support"))
import object_store
from object_store import BUCKET, Server

THREADS = 8
TARGET = 0.8

# An upload and a download.
Transfers = tuple[Callable[[], object], Callable[[], object]]


def in_parallel(transfer: Callable[[int], None]) -> Callable[[], None]:
    def run() -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(transfer, range(THREADS)))

    return run


def bare_http(server: Server, shares: list[memoryview]) -> Transfers:
    def upload(index: int) -> None:
        server.request("PUT", f"http/{index}", body=shares[index])

    def download(index: int) -> None:
        with server.send("GET", f"/{BUCKET}/http/{index}") as response:
            assert response.readinto(shares[index]) == len(shares[index])

    return in_parallel(upload), in_parallel(download)


def aws_sdk(server: Server, shares: list[memoryview]) -> Transfers:
    from pyarrow.fs import S3FileSystem  # noqa: PLC0415

    files = S3FileSystem(
        endpoint_override=server.endpoint,
        region=object_store.REGION,
        request_timeout=60,
        background_writes=False,
    )

    def upload(index: int) -> None:
        with files.open_output_stream(f"{BUCKET}/sdk/{index}") as stream:
            stream.write(shares[index])

    def download(index: int) -> None:
        with files.open_input_file(f"{BUCKET}/sdk/{index}") as file:
            assert file.readinto(shares[index]) == len(shares[index])

    return in_parallel(upload), in_parallel(download)


def seconds_for(work: Callable[[], object]) -> float:
    os.sync()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", help="where the server keeps its data")
    arguments = parser.parse_args()
    state = gpt2_with_moments()
    memory = torch.cat([tensor.flatten() for tensor in state.values()])
    shares = [share.numpy().data.cast("B") for share in memory.chunk(THREADS)]
    url = f"s3://{BUCKET}/cairn"
    with tempfile.TemporaryDirectory(dir=arguments.directory) as data, Server(data) as server:
        environment = object_store.environment_with(object_store.client_settings(server.endpoint))
        os.environ.clear()
        os.environ.update(environment)
        clients: dict[str, Transfers] = {
            "torchcairn": (lambda: tc.save(url, state), lambda: tc.restore(url, state)),
            "bare HTTP": bare_http(server, shares),
        }
        if importlib.util.find_spec("pyarrow"):
            clients["AWS SDK"] = aws_sdk(server, shares)
        rounds = [
            {name: [seconds_for(work) for work in works] for name, works in clients.items()}
            for _ in range(arguments.rounds)
        ]

    print(f"{memory.nbytes / 1e9:.2f} GB in {len(state)} tensors, median of {len(rounds)} rounds")
    ratios = []
    for index, direction in enumerate(["up", "down"]):
        seconds = {name: statistics.median(r[name][index] for r in rounds) for name in clients}
        for name, taken in seconds.items():
            ratios.append(taken / seconds["torchcairn"])
            rate = memory.nbytes / 1e6 / taken
            print(f"{direction:<5}{name:<11}{rate:6.0f} MB/s   torchcairn: {ratios[-1]:.2f}x")
    return 0 if min(ratios) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
