"""A checkpoint of ZeRO-3 with about 3 GB: torchcairn against DeepSpeed's own calls and tools.

Exits with 1 if a target is missed.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import safetensors.torch
import torch
import torch.distributed as dist
from deepspeed import utils

import torchcairn as tc
from engines import MOMENTS, Job, new_llama
from harness import Contender, Result, check_equal, clear, make_durable, race
from ranks import run_ranks

SPEED_UP, MOST_BYTES, SHARE_OF_STALL = 5, 400e6, 0.2
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def new_model() -> torch.nn.Module:
    return new_llama(
        vocab_size=24_000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=16
    )


def new_job(**config: object) -> Job:
    sizes = {"sub_group_size": 10**9, "reduce_bucket_size": 10**7}
    return Job(3, "bf16", sizes, config, new_model)


def checksum(job: Job) -> int:
    total = 0
    for it in job.module.parameters():
        moments = (utils.safe_get_full_optimizer_state(it, name) for name in MOMENTS)
        for tensor in (utils.safe_get_full_fp32_param(it), *moments):
            total = zlib.crc32(tensor.contiguous().numpy(), total)
    return total


def seconds_of(work: Callable[[], object]) -> float:
    """Of the slowest rank."""
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def save(rank: int, folder: Path, rounds: int) -> tuple[Result, int]:
    job = new_job().start(0)
    job.train(range(2))

    def remove(name: str) -> None:
        dist.barrier()
        if rank == 0:
            clear(folder / name)
        dist.barrier()

    def by_deepspeed() -> float:
        remove("zero")
        seconds = seconds_of(lambda: job.model.save_checkpoint(folder / "zero", "step"))
        os.sync()
        return seconds

    result = Result("stall", {"torchcairn": [], "save_checkpoint": [], "with overlap": []})
    ours, theirs, overlapped = result.samples.values()
    for samples, overlap in ((ours, False), (overlapped, True)):
        with tc.Manager(folder / "run", job.state, keep_last=1, overlap=overlap) as manager:
            for step in range(rounds + 1):
                samples.append(seconds_of(functools.partial(manager.save, step)))
                manager.wait()
                if not overlap:
                    theirs.append(by_deepspeed())
        remove("run")
    for samples in result.samples.values():
        del samples[0]  # The first save allocates its buffer.
    return result, checksum(job)


def resume(_: int, folder: Path, is_universal: bool) -> tuple[float, int]:
    job = new_job(checkpoint={"load_universal": is_universal}).start(1)
    if is_universal:
        seconds = seconds_of(lambda: job.model.load_checkpoint(folder, "universal"))
    else:
        seconds = seconds_of(lambda: tc.restore(folder / "zero", job.state))
    return seconds, checksum(job)


def peak_bytes_of(*command: object) -> int:
    """A small process starts it, since a child's peak includes the size of its parent."""
    output = subprocess.run([sys.executable, "-c", PEAK, *command], check=True, capture_output=True)
    return 1024 * int(output.stdout.split()[-1])


def measure_export(folder: Path, rounds: int) -> bool:
    peaks: dict[str, int] = {}

    def exporter(name: str, *command: object) -> Contender:
        def run() -> None:
            peaks[name] = max(
                peaks.get(name, 0), peak_bytes_of(*command, folder / "zero", folder / name)
            )
            make_durable(folder / name)

        return Contender(name, run, prepare=lambda: clear(folder / name))

    script = folder / "zero/zero_to_fp32.py"
    contenders = [
        exporter("torchcairn", "torchcairn", "export"),
        exporter("zero_to_fp32.py", sys.executable, script, "--safe_serialization"),
    ]
    result = race("export", contenders, rounds)
    check_equal(*(safetensors.torch.load_file(folder / it / "model.safetensors") for it in peaks))
    for name, size in peaks.items():
        print(f"  {name:<32}{size / 1e6:8.0f} MB at most")
    is_fast = SPEED_UP * result.median("torchcairn") <= result.median("zero_to_fp32.py")
    return is_fast and peaks["torchcairn"] < MOST_BYTES


def measure_resume(folder: Path, rounds: int, expected: int) -> bool:
    result = Result(
        "resume of 2 ranks on 3", {"torchcairn": [], "ds_to_universal, and its load": []}
    )
    convert = [
        sys.executable,
        "-m",
        "deepspeed.checkpoint.ds_to_universal",
        "--inject_missing_state",
    ]
    convert += ["--input_folder", folder / "zero/step", "--output_folder", folder / "universal"]
    for _ in range(rounds):
        for is_universal, samples in enumerate(result.samples.values()):
            clear(folder / "universal")
            began = time.perf_counter()
            if is_universal:
                subprocess.run(convert, check=True, capture_output=True)
            converting = time.perf_counter() - began
            seconds, found = run_ranks(3, resume, folder, bool(is_universal))[0]
            assert found == expected
            samples.append(converting + seconds)
    ours, theirs = map(result.show().median, result.samples)
    return SPEED_UP * ours <= theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stall, expected = run_ranks(2, save, folder, rounds)[0]
        print(f"{sum(it.stat().st_size for it in folder.rglob('*.pt')) / 1e9:.2f} GB")
        ours, theirs, _ = map(stall.show().median, stall.samples)
        results = [ours <= SHARE_OF_STALL * theirs, measure_export(folder, rounds)]
        results.append(measure_resume(folder, rounds, expected))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
