"""Updates and starts of a server of vLLM: through torchcairn, and in vLLM's own ways.

Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import AutoConfig, AutoTokenizer
from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

import torchcairn as tc
from fine_tuning import MODEL, Weights, trained
from serving import BACKEND, Vllm, environment
from torchcairn.integrations._vllm.server import Server
from torchcairn.integrations.vllm import publish

SHARE_OF_SPARSE, WARM_UP = 0.25, 2
Update = Callable[[int, Weights], tuple[int, float]]  # Gives the bytes and the pause.
START = """
import sys, time
began = time.perf_counter()
from vllm import LLM
from vllm.model_executor.model_loader import BaseModelLoader
load, spent = BaseModelLoader.load_model, []
def timed(*arguments, **keywords):
    before = time.perf_counter()
    model = load(*arguments, **keywords)
    spent.append(time.perf_counter() - before)
    return model
BaseModelLoader.load_model = timed
small = dict(enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=1 << 26)
LLM(sys.argv[1], **small, **eval(sys.argv[2]))
print("seconds", spent[0], time.perf_counter() - began)
"""


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*") if file.is_file())


@contextlib.contextmanager
def pause_of(server: Vllm, seconds: list[float]) -> Iterator[None]:
    began = time.perf_counter()
    server.ask("pause?mode=keep&clear_cache=true", {})
    yield
    server.ask("resume", {})
    seconds.append(time.perf_counter() - began)


def through_torchcairn(server: Vllm, folder: Path, _: Weights) -> Update:
    state: dict[str, Weights] = {}
    manager, ask, times = tc.Manager(folder / "run", state, deltas=True), Server._ask, {}

    def timed_ask(self: Server, endpoint: str, body: object = None) -> Any:
        began = time.perf_counter()
        answer = ask(self, endpoint, body)
        times[endpoint.partition("?")[0]] = began, time.perf_counter()
        return answer

    def update(step: int, weights: Weights) -> tuple[int, float]:
        state["model"], Server._ask = weights, timed_ask
        assert publish(manager, step, server.url).updated
        return size_of(Path(manager.path(step))), times["resume"][1] - times["pause"][0]

    return update


def through_sparse_disk(server: Vllm, folder: Path, first: Weights) -> Update:
    server.ask("init_weight_transfer_engine", {"init_info": {"patch_dir": str(folder)}})
    last, pauses = dict(first), list[float]()

    def update(step: int, weights: Weights) -> tuple[int, float]:
        patches = []
        for name, it in weights.items():
            changed = (
                (it.view(torch.int16) != last[name].view(torch.int16)).view(-1).nonzero()[:, 0]
            )
            patches.append(SparseWeightPatch(name, changed, it.view(-1)[changed], tuple(it.shape)))
        last.update(weights)
        file = save_sparse_patches(patches, folder, step)
        with pause_of(server, pauses):
            server.ask("start_weight_update", {})
            server.ask("update_weights", {"update_info": {"version": step}})
            server.ask("finish_weight_update", {"weight_version": str(step)})
        return file.stat().st_size, pauses[-1]

    return update


def through_an_export(server: Vllm, folder: Path, _: Weights) -> Update:
    pauses: list[float] = []

    def update(step: int, weights: Weights) -> tuple[int, float]:
        (export := folder / f"export-{step}").mkdir()
        safetensors.torch.save_file(weights, export / "model.safetensors")
        with pause_of(server, pauses):
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(export)}}
            server.ask("collective_rpc", reload)
        return size_of(export), pauses[-1]

    return update


WAYS = {
    "torchcairn": (through_torchcairn, BACKEND),
    "sparse_disk": (
        through_sparse_disk,
        ("--weight-transfer-config", '{"backend": "sparse_disk"}'),
    ),
    "export": (through_an_export, ()),
}


def measure_updates(folder: Path, versions: list[Weights]) -> bool:
    results, chances = {}, []
    request = {
        "prompt": "The capital of France is",
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": 5,
    }
    for name, (way, arguments) in WAYS.items():
        (place := folder / name).mkdir()
        with Vllm(folder, folder / "original", *arguments, dtype="bfloat16") as server:
            update, rows = way(server, place, versions[0]), []
            for step, weights in enumerate(versions[1:], 1):
                time.sleep(0.3)  # PyTorch's threads spin for that long.
                began = time.perf_counter()
                size, pause = update(step, weights)
                answer = server.ask("v1/completions", request)
                rows.append((size, pause, time.perf_counter() - began))
        shutil.rmtree(place)
        chances.append(answer["choices"][0]["logprobs"]["top_logprobs"])
        size, pause, total = results[name] = [
            *map(statistics.median, zip(*rows[WARM_UP:], strict=True))
        ]
        print(f"{name:<12}{size / 1e6:8.2f} MB, pause {pause:.3f} s, answer after {total:.3f} s")
    assert chances[0] == chances[1] == chances[2]
    ours, sparse, export = results.values()
    return ours[0] <= SHARE_OF_SPARSE * sparse[0] and ours[1] < min(sparse[1], export[1])


def measure_starts(folder: Path, weights: Weights, rounds: int) -> bool:
    with tc.Manager(folder / "run", {"model": weights}) as manager:
        manager.save(1)
    ours = {"load_format": "torchcairn"}
    from_run = ours | {"model_loader_extra_config": {"path": str(folder / "run")}}
    ways = {
        "vLLM's loader, without the plugin": None,
        "vLLM's loader": {},
        "torchcairn, safetensors": ours,
        "torchcairn, a run": from_run,
        "the same, with the backend": from_run
        | {"weight_transfer_config": {"backend": "torchcairn"}},
    }

    def start(options: dict[str, Any] | None) -> list[float]:
        settings = environment(folder, has_plugin=options is not None)
        settings["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        command = [sys.executable, "-c", START, folder / "original", repr(options or {})]
        output = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        return [float(it) for it in output.stdout.rpartition("seconds")[2].split()[:2]]

    times = [{name: start(options) for name, options in ways.items()} for _ in range(rounds)]
    loading = {}
    for name in ways:
        loading[name], total = map(statistics.median, zip(*(it[name] for it in times), strict=True))
        print(f"{name:<36}loading {loading[name]:.2f} s, all {total:.2f} s")
    return loading["torchcairn, a run"] <= loading["vLLM's loader"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--starts", type=int, default=5)
    arguments = parser.parse_args()
    versions = list(trained(1e-5, arguments.steps + 1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoConfig.from_pretrained(MODEL).save_pretrained(folder / "original")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "original")
        safetensors.torch.save_file(versions[0], folder / "original/model.safetensors")
        results = [measure_updates(folder, versions)] if arguments.steps else []
        results += (
            [measure_starts(folder, versions[0], arguments.starts)] if arguments.starts else []
        )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
