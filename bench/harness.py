"""Times contenders in turn, round after round, and compares their medians."""

import gc
import os
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

Tensors = dict[str, torch.Tensor]


def nothing() -> None:
    pass


@dataclass
class Contender:
    name: str
    run: Callable[[], object]
    # Neither of these is timed. `check` gets what `run` returned.
    prepare: Callable[[], object] = nothing
    check: Callable[[object], object] = lambda _: None


@dataclass
class Result:
    case: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    unit: str = "s"

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def show(self) -> "Result":
        print(f"\n{self.case}")
        ours = self.median(next(iter(self.samples)))
        for name, samples in self.samples.items():
            spread = f"({min(samples):.3g} to {max(samples):.3g})"
            ratio = self.median(name) / ours if ours else float("nan")
            print(
                f"  {name:<32}{self.median(name):9.4f} {self.unit}  {spread:<20}{ratio:7.2f}x",
                flush=True,
            )
        return self


def race(case: str, contenders: list[Contender], rounds: int) -> Result:
    """The order changes with each round, so that nobody always follows the same rival."""
    result = Result(case, {contender.name: [] for contender in contenders})
    order = random.Random(0)
    for _ in range(rounds):
        for contender in order.sample(contenders, len(contenders)):
            contender.prepare()
            gc.collect()
            start = time.perf_counter()
            outcome = contender.run()
            result.samples[contender.name].append(time.perf_counter() - start)
            contender.check(outcome)
            del outcome
    return result.show()


def gpt2_with_moments(layers: int = 12) -> Tensors:
    """GPT-2 small's shapes with Adam's two moments: 444 tensors, 1.49 GB."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    norms = ["ln_f"]
    for layer in range(layers):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        linears = {
            "attn.c_attn": (768, 2304),
            "attn.c_proj": (768, 768),
            "mlp.c_fc": (768, 3072),
            "mlp.c_proj": (3072, 768),
        }
        for name, shape in linears.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[1:]}
    shapes |= {f"{norm}.{part}": (768,) for norm in norms for part in ("weight", "bias")}
    kinds = "model", "exp_avg", "exp_avg_sq"
    return {
        f"{kind}.{name}": random_tensor(*shape) for kind in kinds for name, shape in shapes.items()
    }


def as_model_and_optimizer(tensors: Tensors) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """Live objects that have the memory of `gpt2_with_moments()`."""
    model = torch.nn.ParameterList(
        tensor for key, tensor in tensors.items() if key.startswith("model.")
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter, key in zip(model, tensors, strict=False):
        moments = {
            name: tensors[key.replace("model", name, 1)] for name in ("exp_avg", "exp_avg_sq")
        }
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


def uniform(count: int, size: int) -> Tensors:
    """`count` tensors of `size` bytes."""
    return {f"layer{i // 10}.tensor{i % 10}": random_tensor(size // 4) for i in range(count)}


_NOISE = torch.randn(2**22 + 9973)


def random_tensor(*shape: int) -> torch.Tensor:
    """Cut from one stretch of noise, since drawing gigabytes would take longer than saving them."""
    tensor = torch.empty(shape)
    for part in tensor.view(-1).split(2**22):
        part.copy_(_NOISE.narrow(0, random.randrange(9973), len(part)))
    return tensor


def check_equal(actual: Tensors, expected: Tensors) -> None:
    if actual.keys() != expected.keys() or not all(
        torch.equal(actual[key], expected[key]) for key in expected
    ):
        raise AssertionError("the restored values are wrong")


def files_in(path: Path) -> Iterator[Path]:
    return (file for file in [path, *path.rglob("*")] if file.is_file())


def make_durable(path: Path) -> None:
    """For a peer that does not sync its files and their directories."""
    for entry in [*path.rglob("*"), path, path.parent]:
        descriptor = os.open(entry, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def drop_from_cache(path: Path) -> None:
    for file in files_in(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bring_into_cache(path: Path) -> None:
    for file in files_in(path):
        with file.open("rb") as stream:
            while stream.read(1 << 20):
                pass


def clear(path: Path) -> None:
    """Removes it, and lets the file system finish doing so."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()
