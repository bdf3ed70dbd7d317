"""Other clients of S3. Each moves the same bytes to and from memory, and verifies none."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import obstore
import safetensors.torch
from obstore.store import S3Store
from runai_model_streamer import SafetensorsStreamer
from s3torchconnector import S3ClientConfig, S3ReaderConstructor
from s3torchconnector._s3client import S3Client

from harness import Tensors
from object_store import BUCKET, REGION, Server

THREADS = 8

# An upload, if the client has one, and a download.
Transfers = tuple[Callable[[], object] | None, Callable[[], object]]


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


def with_obstore(server: Server, shares: list[memoryview]) -> Transfers:
    options = {"allow_http": True, "timeout": "600s"}
    store = S3Store(BUCKET, endpoint=server.endpoint, client_options=options)

    def upload(index: int) -> None:
        obstore.put(store, f"obstore/{index}", shares[index])

    def download(index: int) -> None:
        filled = 0
        for chunk in obstore.get(store, f"obstore/{index}").stream(min_chunk_size=0):
            shares[index][filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        assert filled == len(shares[index])

    return in_parallel(upload), in_parallel(download)


def with_connector(server: Server, shares: list[memoryview]) -> Transfers:
    config = S3ClientConfig(force_path_style=True)
    client = S3Client(REGION, endpoint=server.endpoint, s3client_config=config)
    unbuffered = S3ReaderConstructor.range_based(buffer_size=0)

    def upload(index: int) -> None:
        with client.put_object(BUCKET, f"connector/{index}") as writer:
            writer.write(shares[index])

    def download(index: int) -> None:
        reader = client.get_object(BUCKET, f"connector/{index}", reader_constructor=unbuffered)
        assert reader.readinto(shares[index]) == len(shares[index])

    return in_parallel(upload), in_parallel(download)


def with_streamer(server: Server, state: Tensors) -> Transfers:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    server.request("PUT", "model.safetensors", body=safetensors.torch.save(state))

    def download() -> None:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"s3://{BUCKET}/model.safetensors")
            for name, tensor in streamer.get_tensors():
                state[name].copy_(tensor)

    return None, download
