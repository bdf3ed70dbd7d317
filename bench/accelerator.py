"""Times stalls and restores of a model on an accelerator, beside DCP and safetensors.

It writes less than twice the model's size. So our later saves reuse the files of the first, which
changes only the work in the background, and DCP's background saves drop what they have staged. The
peers restore two fifths of the layers. Each time is given in copies of as many bytes.
"""

import argparse
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.storage import WriteResult

import torchcairn as tc

COPY_BUFFER = 2**30
REPEATS = 3
PEERS_SHARE = 0.4


def make_model(size: int, device: torch.device) -> nn.ParameterList:
    """Layers with the proportions of a language model's, in bfloat16."""
    width = 4096 if size > 2e9 else 512
    shapes = [(width, width)] * 4 + [(width * 7 // 2, width)] * 3 + [(width,)] * 2
    layers = max(round(size / sum(2 * torch.Size(it).numel() for it in shapes)), 1)
    return nn.ParameterList(
        torch.randn(it, dtype=torch.bfloat16, device=device) for it in shapes * layers
    )


def size_of(model: nn.Module) -> int:
    return sum(it.nbytes for it in model.parameters())


class DroppingWriter(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result([])
        return written

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        pass


class Bench:
    def __init__(self, size: int, device: torch.device, folder: Path) -> None:
        self.device, self.folder = device, folder
        self.model = make_model(size, device)
        self.size = size_of(self.model)
        self.down, self.up = self.pinned_copy(to_host=True), self.pinned_copy(to_host=False)

    def timed(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """Until the caller's stream is free again, since work may be left on it."""
        self.wait()
        start = time.perf_counter()
        result = work()
        self.wait()
        return time.perf_counter() - start, result

    def wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()

    def pinned_copy(self, *, to_host: bool) -> float:
        size = min(self.size, COPY_BUFFER)
        host = torch.zeros(size, dtype=torch.uint8, pin_memory=self.device.type != "cpu")
        there = torch.zeros(size, dtype=torch.uint8, device=self.device)
        copy = partial(
            *((host.copy_, there) if to_host else (there.copy_, host)), non_blocking=True
        )
        return min(self.timed(copy)[0] for _ in range(5)) * self.size / size

    def stalls(self, name: str, start: Callable[[], Callable[[], Any]], target: str = "") -> None:
        """`start` saves in the background, and returns what waits for the end."""
        times = []
        for _ in range(1 + REPEATS):
            seconds, finish = self.timed(start)
            finish()
            if not times:
                report(f"{name}, first", seconds, self.down)
            times.append(seconds)
        report(f"{name}, later", statistics.median(times[1:]), self.down, target)

    def restores(
        self, name: str, model: nn.Module, work: Callable[[], Any], target: str = ""
    ) -> None:
        """After one that fills the page cache."""
        expected = [it.sum().item() for it in model.parameters()]
        times = []
        for _ in range(1 + REPEATS):
            for parameter in model.parameters():
                parameter.data.zero_()
            times.append(self.timed(work)[0])
            if [it.sum().item() for it in model.parameters()] != expected:
                raise RuntimeError(f"{name}: the restored values differ")
        copy = self.up * size_of(model) / self.size
        report(f"{name}, warm", statistics.median(times[1:]), copy, target)

    def ours(self) -> None:
        run, steps = self.folder / "run", itertools.count(1)

        def start(manager: tc.Manager) -> Callable[[], None]:
            manager.save(next(steps))
            return manager.wait

        for name, target in (("stall", "1.1 copies"), ("stall with overlap", "10 ms")):
            with tc.Manager(run, self.model, reuse=True, overlap=name != "stall") as manager:
                manager.restore()
                self.stalls(f"torchcairn: {name}", partial(start, manager), target)
        restore = partial(tc.restore, run, self.model)
        self.restores("torchcairn: restore", self.model, restore, "1.3 copies")

    def peers(self) -> None:
        def start(writer: DroppingWriter) -> Callable[[], Any]:
            return dcp.async_save(self.model.state_dict(), storage_writer=writer).result

        self.stalls("DCP: stall", partial(start, DroppingWriter(self.folder / "dropped")))
        if self.device.type != "cpu":
            pinning = DroppingWriter(self.folder / "dropped", cache_staged_state_dict=True)
            self.stalls("DCP: stall with a pinned cache", partial(start, pinning))

        part = self.model[: int(len(self.model) * PEERS_SHARE)]
        state, file = part.state_dict(), self.folder / "model.safetensors"
        safetensors.torch.save_file(state, file)
        self.restores(
            "safetensors: restore",
            part,
            lambda: part.load_state_dict(safetensors.torch.load_file(file)),
        )
        dcp.save(state, checkpoint_id=self.folder / "dcp")
        load = partial(dcp.load, state, checkpoint_id=self.folder / "dcp")
        self.restores("DCP: restore", part, load)


def report(name: str, seconds: float, copy: float, target: str = "") -> None:
    aim = f"   target: {target}" if target else ""
    print(f"{name:40}{seconds * 1e3:10.1f} ms{seconds / copy:8.2f} copies{aim}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--gigabytes", type=float, help="10, or 0.5 on the CPU")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # DCP's, about the lack of a process group.
    with tempfile.TemporaryDirectory() as folder:
        gigabytes = arguments.gigabytes or (0.5 if arguments.device.type == "cpu" else 10)
        bench = Bench(int(gigabytes * 1e9), arguments.device, Path(folder))
        print(f"{bench.size / 1e9:.2f} GB on {arguments.device}, torch {torch.__version__}")
        print(f"one copy: {bench.down * 1e3:.1f} ms to pinned memory, {bench.up * 1e3:.1f} ms back")
        bench.ours()
        bench.peers()


if __name__ == "__main__":
    main()
