"""The cases that run in one process."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import torchcairn as tc
from harness import (
    Contender,
    Result,
    Tensors,
    as_model_and_optimizer,
    bring_into_cache,
    check_equal,
    clear,
    drop_from_cache,
    files_in,
    gpt2_with_moments,
    race,
    uniform,
)
from peers import DCP, DIRECT, OURS, RAW, SAFETENSORS, TORCH, Peer, cold_readers


def saves(case: str, folder: Path, state: Tensors, peers: list[Peer], rounds: int) -> Result:
    """Leaves each peer's checkpoint in `folder`."""
    contenders = [
        Contender(
            peer.name,
            functools.partial(peer.save, place(folder, peer), state),
            functools.partial(clear, place(folder, peer)),
        )
        for peer in peers
    ]
    return race(case, contenders, rounds)


def place(folder: Path, peer: Peer) -> Path:
    return folder / peer.name.replace("/", "")


def restores(
    case: str, folder: Path, state: Tensors, peers: list[Peer], rounds: int, *, cold: bool = False
) -> Result:
    targets = {key: torch.empty_like(tensor) for key, tensor in state.items()}

    def prepare(path: Path) -> None:
        if not path.exists():
            next(peer for peer in peers if place(folder, peer) == path).save(path, state)
        for target in targets.values():
            target.zero_()
        (drop_from_cache if cold else bring_into_cache)(path)

    contenders = [
        Contender(
            peer.name,
            functools.partial(peer.restore, place(folder, peer), targets),
            functools.partial(prepare, place(folder, peer)),
            (lambda _: None) if peer is DIRECT else lambda _: check_equal(targets, state),
        )
        for peer in peers
    ]
    return race(case, contenders, rounds)


def large_save(folder: Path, where: str, peers: list[Peer], rounds: int) -> Iterator[Result]:
    yield saves(f"large, durable save, {where}", folder, gpt2_with_moments(), peers, rounds)


def large_restore(folder: Path, where: str, peers: list[Peer], rounds: int) -> Iterator[Result]:
    state = gpt2_with_moments()
    yield restores(f"large, restore in place, warm cache, {where}", folder, state, peers, rounds)
    if where == "disk":
        case, readers = "large, restore in place, cold cache, disk", [*peers, *cold_readers()]
        yield restores(case, folder, state, readers, rounds, cold=True)


def large_load(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    state = gpt2_with_moments()
    contenders = []
    for peer, name, load in ((OURS, "torchcairn", tc.load), (TORCH, "torch.load", torch.load)):
        peer.save(place(folder, peer), state)
        run = functools.partial(load, place(folder, peer))
        contenders.append(Contender(name, run, check=lambda loaded: check_equal(loaded, state)))
    yield race(f"large, load into new tensors, {where}", contenders, rounds)


def many(folder: Path, where: str, peers: list[Peer], rounds: int) -> Iterator[Result]:
    state = uniform(20_000, 4096)
    peers = [peer for peer in peers if peer is not RAW]
    yield saves(f"many, durable save, {where}", folder, state, peers, rounds)
    yield restores(f"many, restore in place, {where}", folder, state, peers, rounds)


def stall(folder: Path, where: str, peers: list[Peer], rounds: int) -> Iterator[Result]:
    """How long training is held up, from the second save on."""
    tensors = gpt2_with_moments()
    model, optimizer = as_model_and_optimizer(tensors)
    state = {"model": model, "optimizer": optimizer}
    buffers = [torch.zeros_like(tensor) for tensor in tensors.values()]
    writer = dcp.FileSystemWriter(folder / "DCP", cache_staged_state_dict=False)

    def finish(handle: tc.SaveHandle) -> None:
        handle.wait()
        check_equal(tc.load(folder / "ours", select="model")["model"], model.state_dict())

    contenders = [
        Contender("torchcairn", lambda: tc.save_async(folder / "ours", state), check=finish),
        Contender(
            "torchcairn, overlap",
            lambda: tc.save_async(folder / "ours", state, overlap=True),
            check=finish,
        ),
        Contender(
            "copy into ready buffers", lambda: torch._foreach_copy_(buffers, list(tensors.values()))
        ),
    ]
    if DCP in peers:
        contenders.append(
            Contender(
                "DCP",
                lambda: dcp.async_save(tensors, storage_writer=writer),
                lambda: clear(folder / "DCP"),
                lambda future: future.result(),
            )
        )
    for contender in contenders:
        contender.check(contender.run())
    yield race(f"large, stall of a background save, {where}", contenders, rounds)


def scaling(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    """Ten times the bytes needs 10 GB of memory and as much again for the files."""
    pairs = {
        "tensors": {"2,000 of 500 kB": (2_000, 500_000), "20,000 of 50 kB": (20_000, 50_000)},
        "tensors and bytes": {"20,000 of 4 kB": (20_000, 4096), "200,000 of 4 kB": (200_000, 4096)},
        "bytes": {"250 of 4 MB": (250, 4_000_000), "250 of 40 MB": (250, 40_000_000)},
    }
    for what, sizes in pairs.items():
        states = {name: uniform(*size) for name, size in sizes.items()}
        paths = {name: folder / str(i) for i, name in enumerate(states)}
        saving = [
            Contender(
                name,
                functools.partial(tc.save, paths[name], state),
                functools.partial(clear, paths[name]),
            )
            for name, state in states.items()
        ]
        yield race(f"ten times the {what}, save, {where}", saving, rounds)
        restoring = [
            Contender(name, functools.partial(tc.restore, paths[name], state))
            for name, state in states.items()
        ]
        yield race(f"ten times the {what}, restore, {where}", restoring, rounds)
        del states, saving, restoring
        for path in paths.values():
            clear(path)


def reuse(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    model = torch.nn.ParameterList(uniform(200, 5_000_000).values())
    for parameter in list(model)[:190]:
        parameter.requires_grad_(False)
    written = Result(f"95% frozen of 1 GB, bytes written by a later step, {where}", unit="GB")
    managers = {
        name: tc.Manager(folder / name, model, reuse=name == "reuse", background=False, keep_last=2)
        for name in ("reuse", "no reuse")
    }

    def change() -> None:
        for parameter in list(model)[190:]:
            parameter.data += 1

    def count(name: str, step: int) -> None:
        path = Path(managers[name].path(step))
        check_equal(tc.load(path), model.state_dict())
        new = sum(file.stat().st_size for file in files_in(path) if file.stat().st_nlink == 1)
        written.samples.setdefault(name, []).append(new / 1e9)

    def save(name: str) -> int:
        step = len(written.samples.get(name, ())) + 1
        managers[name].save(step)
        return step

    for manager in managers.values():
        manager.save(0)
    contenders = [
        Contender(name, functools.partial(save, name), change, functools.partial(count, name))
        for name in managers
    ]
    yield race(f"95% frozen of 1 GB, save, {where}", contenders, rounds)
    yield written.show()


def memory(folder: Path, where: str, peers: list[Peer], _: int) -> Iterator[Result]:
    """The rise of the peak resident size, each in a new process. Mapped file pages count."""
    for workload in ("large", "one 4 GB tensor"):
        results = [
            Result(f"extra memory, {workload}, {verb}, {where}", unit="MiB")
            for verb in ("save", "restore")
        ]
        for peer in (peer for peer in peers if peer in (OURS, SAFETENSORS, TORCH, DCP)):
            command = [sys.executable, __file__, peer.name, workload, str(place(folder, peer))]
            sizes = subprocess.run(
                command, check=True, capture_output=True, text=True
            ).stdout.split()
            for result, size in zip(results, sizes, strict=True):
                result.samples[peer.name] = [float(size)]
            clear(place(folder, peer))
        yield from (result.show() for result in results)


def print_extra_memory(name: str, workload: str, path: str) -> None:
    def mebibytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    peer = next(peer for peer in (OURS, SAFETENSORS, TORCH, DCP) if peer.name == name)
    state = gpt2_with_moments() if workload == "large" else uniform(1, 4_000_000_000)
    for verb in (peer.save, peer.restore):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = mebibytes("VmRSS:")
        verb(Path(path), state)
        print(mebibytes("VmHWM:") - before)


if __name__ == "__main__":
    print_extra_memory(*sys.argv[1:])
