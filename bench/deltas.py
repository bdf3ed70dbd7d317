"""Deltas of real AdamW steps: their bytes, their speed, and how soon a follower serves them.

The weights are saved as bfloat16. Exits with 1 if a target is missed.
"""

import argparse
import collections
import copy
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import delta_peers
import object_store
import slow_link
import torchcairn as tc
from fine_tuning import Weights, trained
from object_store import BUCKET, Server

TIMED_RATE = 1e-5
SHARE_OF_PAIRS, BYTES_PER_SECOND, SOONER, STALL = 0.25, 4e9, 15, 1.2


def module_of(weights: Weights) -> torch.nn.ParameterList:
    return torch.nn.ParameterList(it.clone() for it in weights.values())


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Pipeline:
    """A trainer's manager, and a server's follower of its run."""

    def __init__(self, run: str, weights: Weights, *, deltas: bool) -> None:
        self.run, self.step = run, 0
        self._model = module_of(weights)
        self._manager = tc.Manager(run, {"model": self._model}, deltas=deltas, keep_last=8)
        self._follower = tc.Follower(run, copy.deepcopy(self._model), poll_seconds=None)

    def pass_on(self, weights: Weights) -> dict[str, float]:
        """The seconds of each stage."""
        self.step += 1
        with torch.no_grad():
            torch._foreach_copy_(list(self._model), list(weights.values()))
        time.sleep(0.25)  # PyTorch's threads spin for that long, on the cores that are measured.
        times = {
            "stall": seconds(lambda: self._manager.save(self.step)),
            "write": seconds(self._manager.wait),
            "read": seconds(self._follower.refresh),
        }
        with self._follower.lease() as (served, step):
            assert step == self.step
            assert all(map(torch.equal, served, weights.values()))
        return times | {"all": sum(times.values())}

    def close(self) -> None:
        self._follower.close()
        self._manager.close()


def measure_bytes(rate: float, steps: int, every: int, last: collections.deque[Weights]) -> bool:
    """The other encodings are slow, so all are compared on some of the steps."""
    totals: dict[str, float] = collections.defaultdict(float)
    stored = []
    with tempfile.TemporaryDirectory() as run:
        state: Weights = {}
        with tc.Manager(run, state, deltas=True) as manager:
            for step, weights in enumerate(trained(rate, steps), 1):
                before = dict(state)
                state.update(weights)
                manager.save(step)
                manager.wait()
                last.append(weights)
                whole = sum(it.nbytes for it in weights.values())
                size = sum(file.stat().st_size for file in Path(manager.path(step)).iterdir())
                if size < whole:
                    stored.append(size)
                if before and step % every == 0:
                    # An anchor has its delta beside the weights.
                    sizes = {"torchcairn": size % whole} | delta_peers.sizes_of(before, weights)
                    for name, each in sizes.items():
                        totals[name] += each / (steps // every)
    ratios = ", ".join(f"{name} {whole / size:.1f}x" for name, size in totals.items())
    print(f"{rate:g}: {totals['pairs'] / 3 / whole:.2%} changed. {ratios}")
    print(f"  all {len(stored)} deltas: {whole / statistics.mean(stored):.1f}x", flush=True)
    return totals["torchcairn"] < min(totals["arc_v3"], SHARE_OF_PAIRS * totals["pairs"])


def medians(run: str, versions: list[Weights], *, deltas: bool) -> dict[str, float]:
    """The first two steps of a run are whole, and fill the follower's copies."""
    pipeline = Pipeline(run, versions[0], deltas=deltas)
    times = [pipeline.pass_on(weights) for weights in versions][2:]
    pipeline.close()
    found = {stage: statistics.median(it[stage] for it in times) for stage in times[0]}
    stages = ", ".join(f"{stage} {it:.3f} s" for stage, it in found.items())
    print(f"  {'deltas' if deltas else 'whole':<7}{stages}", flush=True)
    return found


def measure_speed(versions: list[Weights]) -> bool:
    size = sum(it.nbytes for it in versions[0].values())
    print("In memory")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        whole, ours = (medians(f"{folder}/{it}", versions, deltas=it) for it in (False, True))
    encoding, patching = size / (ours["stall"] + ours["write"]), size / ours["read"]
    stall = ours["stall"] / whole["stall"]
    print(f"  saving {encoding / 1e9:.1f} GB/s, following {patching / 1e9:.1f} GB/s")
    print(f"  the stall is {stall:.2f}x that of whole steps")
    is_met = min(encoding, patching) >= BYTES_PER_SECOND and stall <= STALL
    with tempfile.TemporaryDirectory() as data, Server(data) as server:
        for round_trip in (0, slow_link.ROUND_TRIP):
            print(f"Through MinIO at 100 MB/s, with {round_trip * 1000:.0f} ms for a round trip")
            with slow_link.before(server.port, round_trip) as port:
                settings = object_store.client_settings(f"http://127.0.0.1:{port}")
                environment = object_store.environment_with(settings)
                os.environ.clear()
                os.environ.update(environment)
                url = f"s3://{BUCKET}/{round_trip}"
                whole = medians(f"{url}/whole", versions[:4], deltas=False)
                ours = medians(f"{url}/deltas", versions, deltas=True)
            print(f"  {whole['all'] / ours['all']:.1f}x sooner")
            is_met &= round_trip > 0 or whole["all"] >= SOONER * ours["all"]
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5, 1e-4])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--peers-every", type=int, default=10)
    arguments = parser.parse_args()
    timed: collections.deque[Weights] = collections.deque(maxlen=9)
    results = [
        measure_bytes(
            rate,
            arguments.steps,
            arguments.peers_every,
            timed if rate == TIMED_RATE else collections.deque(maxlen=0),
        )
        for rate in arguments.rates
    ]
    if timed:
        results.append(measure_speed(list(timed)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
