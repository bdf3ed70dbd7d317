"""Times saves and restores of a model on an accelerator, beside torch.save, safetensors and DCP."""

import argparse
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchcairn as tc

COPY_BUFFER = 2**30


def make_model(size: int, device: torch.device) -> nn.Module:
    """Layers with the proportions of a language model's, in bfloat16."""
    width = 4096 if size > 2e9 else 512
    shapes = [(width, width)] * 4 + [(width * 7 // 2, width)] * 3 + [(width,)] * 2
    layers = max(round(size / sum(2 * torch.Size(it).numel() for it in shapes)), 1)
    return nn.ParameterList(
        torch.randn(it, dtype=torch.bfloat16, device=device) for it in shapes * layers
    )


class Bench:
    def __init__(self, size: int, device: torch.device, folder: Path) -> None:
        self.device, self.path = device, folder / "checkpoint"
        self.model = make_model(size, device)
        self.size = sum(it.nbytes for it in self.model.parameters())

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

    def stall(self, start: Callable[[], Callable[[], Any]]) -> float:
        """`start` saves in the background, and returns what waits for the end."""
        self.clear()
        seconds, finish = self.timed(start)
        finish()
        return seconds

    def save(self, work: Callable[[], Any]) -> float:
        self.clear()
        return self.timed(work)[0]

    def restore(self, work: Callable[[], Any]) -> float:
        """The second of two, so from the page cache."""
        expected = [it.sum().item() for it in self.model.parameters()]
        work()
        for parameter in self.model.parameters():
            parameter.data.zero_()
        seconds = self.timed(work)[0]
        if [it.sum().item() for it in self.model.parameters()] != expected:
            raise RuntimeError("the restored values differ")
        return seconds

    def clear(self) -> None:
        shutil.rmtree(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)

    def rows(self) -> Iterator[tuple[str, float]]:
        model, path, state = self.model, self.path, self.model.state_dict()
        for which in ("first", "later"):
            yield (
                f"torchcairn: stall, {which} save",
                self.stall(lambda: tc.save_async(path, model).wait),
            )
        yield (
            "torchcairn: stall, overlap",
            self.stall(lambda: tc.save_async(path, model, overlap=True).wait),
        )
        yield "torchcairn: save, synced", self.save(lambda: tc.save(path, model))
        yield "torchcairn: restore", self.restore(lambda: tc.restore(path, model))
        yield "torch.save: save, not synced", self.save(lambda: torch.save(state, path))
        yield (
            "torch.save: restore",
            self.restore(lambda: model.load_state_dict(torch.load(path, "cpu", mmap=True))),
        )
        yield (
            "safetensors: save, not synced",
            self.save(lambda: safetensors.torch.save_file(state, path)),
        )
        yield (
            "safetensors: restore",
            self.restore(lambda: model.load_state_dict(safetensors.torch.load_file(path))),
        )
        for which in ("first", "later"):
            yield (
                f"DCP: stall, {which} save",
                self.stall(lambda: dcp.async_save(state, checkpoint_id=path).result),
            )
        yield "DCP: restore", self.restore(lambda: dcp.load(state, checkpoint_id=path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--gigabytes", type=float, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # DCP's, about the lack of a process group.
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(int(arguments.gigabytes * 1e9), arguments.device, Path(folder))
        down, up = bench.pinned_copy(to_host=True), bench.pinned_copy(to_host=False)
        print(f"{bench.size / 1e9:.2f} GB on {arguments.device}, torch {torch.__version__}")
        print(f"one pinned copy: {down * 1e3:.1f} ms to the host, {up * 1e3:.1f} ms back")
        for name, seconds in bench.rows():
            copies = seconds / (up if name.endswith("restore") else down)
            print(f"{name:32}{seconds * 1e3:10.1f} ms{copies:8.2f} copies", flush=True)


if __name__ == "__main__":
    main()
