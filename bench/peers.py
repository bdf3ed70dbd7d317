"""torchcairn, its peers with their fastest settings, and plain I/O as the limit."""

import importlib.util
import mmap
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import torchcairn as tc
from harness import Tensors, make_durable

THREADS = len(os.sched_getaffinity(0))
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


@dataclass
class Peer:
    name: str
    save: Callable[[Path, Tensors], object]  # Until it is durable.
    restore: Callable[[Path, Tensors], object]  # In place.


def copy_into(targets: Tensors, loaded: Tensors) -> None:
    for key, target in targets.items():
        target.copy_(loaded[key])


def torch_save(path: Path, state: Tensors) -> None:
    torch.save(state, path)
    make_durable(path)


def safetensors_save(path: Path, state: Tensors) -> None:
    safetensors.torch.save_file(state, path)
    make_durable(path)


def dcp_save(path: Path, state: Tensors) -> None:
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=THREADS))


def on_threads(path: Path, state: Tensors, work: Callable[[Path, list[memoryview]], None]) -> None:
    """Gives each thread a file and an equal share of the bytes."""
    shares: list[list[memoryview]] = [[] for _ in range(THREADS)]
    sizes = [0] * THREADS
    for tensor in state.values():
        idlest = sizes.index(min(sizes))
        shares[idlest].append(memoryview(tensor.numpy()).cast("B"))
        sizes[idlest] += tensor.nbytes
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, [path / str(i) for i in range(THREADS)], shares))


def raw_write(path: Path, state: Tensors) -> None:
    def write(file: Path, parts: list[memoryview]) -> None:
        with file.open("wb") as stream:
            stream.writelines(parts)
            stream.flush()
            os.fsync(stream.fileno())

    path.mkdir()
    on_threads(path, state, write)


def raw_read(path: Path, state: Tensors) -> None:
    def read(file: Path, parts: list[memoryview]) -> None:
        with file.open("rb") as stream:
            for part in parts:
                stream.readinto(part)

    on_threads(path, state, read)


def direct_read(path: Path, state: Tensors) -> None:
    """The disk's own rate: large direct reads on many threads, of which it keeps nothing."""
    size = 4 << 20

    def read(job: tuple[Path, range]) -> None:
        descriptor, buffer = (
            os.open(job[0], os.O_RDONLY | os.O_DIRECT),
            mmap.mmap(-1, size, mmap.MAP_PRIVATE),
        )
        for offset in job[1]:
            os.preadv(descriptor, [buffer], offset)
        os.close(descriptor)

    files = [(it, range(0, it.stat().st_size, size)) for it in path.iterdir()]
    jobs = [(it, offsets[lane::4]) for it, offsets in files for lane in range(4)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(read, jobs))


OURS = Peer("torchcairn", tc.save, tc.restore)
RAW = Peer("raw I/O", raw_write, raw_read)
DIRECT = Peer("direct reads", raw_write, direct_read)
TORCH = Peer(
    "torch.save", torch_save, lambda path, state: copy_into(state, torch.load(path, mmap=True))
)
SAFETENSORS = Peer(
    "safetensors",
    safetensors_save,
    lambda path, state: copy_into(state, safetensors.torch.load_file(path)),
)
DCP = Peer("DCP", dcp_save, lambda path, state: dcp.load(state, checkpoint_id=path))


def torchsnapshot_peer() -> Peer:
    from torchsnapshot import Snapshot, StateDict  # noqa: PLC0415

    def save(path: Path, state: Tensors) -> None:
        Snapshot.take(str(path), {"state": StateDict(state)})
        make_durable(path)

    return Peer(
        "torchsnapshot",
        save,
        lambda path, state: Snapshot(str(path)).restore({"state": StateDict(state)}),
    )


def torch_checkpointing_peer() -> Peer:
    from torch_checkpointing import CheckpointManager  # noqa: PLC0415
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig  # noqa: PLC0415

    config = CheckpointManager.Config.with_sync_save()
    # Its default, direct I/O, fails on ext4 for want of alignment.
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    manager = config.build()

    def save(path: Path, state: Tensors) -> None:
        manager.save(str(path), {"state": state})
        make_durable(path)

    return Peer(
        "torch-checkpointing", save, lambda path, state: manager.load(path, into={"state": state})
    )


def by_fastsafetensors(path: Path, state: Tensors) -> None:
    from fastsafetensors import fastsafe_open  # noqa: PLC0415

    with fastsafe_open([str(path)], nogds=True, device="cpu") as file:
        copy_into(state, {key: file.get_tensor(key) for key in state})


def by_the_streamer(path: Path, state: Tensors) -> None:
    from runai_model_streamer import SafetensorsStreamer  # noqa: PLC0415

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        for key, tensor in streamer.get_tensors():
            state[key].copy_(tensor)


def cold_readers() -> list[Peer]:
    """The last two take part if they are installed."""
    optional = {"fastsafetensors": by_fastsafetensors, "runai_model_streamer": by_the_streamer}
    return [
        DIRECT,
        Peer("torchcairn, safetensors", safetensors_save, tc.restore),
        *(
            Peer(name, safetensors_save, it)
            for name, it in optional.items()
            if importlib.util.find_spec(name)
        ),
    ]


def all_peers() -> list[Peer]:
    """The optional ones take part if they are installed."""
    optional = {
        "torchsnapshot": torchsnapshot_peer,
        "torch_checkpointing": torch_checkpointing_peer,
    }
    return [
        OURS,
        RAW,
        SAFETENSORS,
        TORCH,
        DCP,
        *(make() for name, make in optional.items() if importlib.util.find_spec(name)),
    ]
