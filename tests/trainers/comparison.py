"""One run made five ways: unbroken and resumed, by a library alone and with torchcairn."""

import contextlib
import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import jobs
import torchcairn as tc


@dataclass(frozen=True)
class Life:
    """One process's part in a run."""

    directory: Path
    is_stock: bool = False
    stop_at: int | None = None  # It dies once this step's checkpoint has been made.
    resume: bool = False

    def seed(self):
        """A resumed run starts from other generators, so that nothing agrees by luck."""
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(100 * self.resume + jobs.rank())


class Augmented(torch.utils.data.Dataset):
    """Each generator has a part in a sample."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        shift = torch.randint(9, ()) + random.randrange(9) + np.random.randint(9)
        row = (jobs.tokens(index) + shift) % 64
        return {"input_ids": row, "labels": row}


class Stream(torch.utils.data.IterableDataset):
    """It has a state, and notes each sample that it makes in this process."""

    def __init__(self, length=1000):
        self.length, self.next, self.made = length, 0, []

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        while self.next < self.length:
            self.made.append(self.next)
            self.next += 1
            row = jobs.tokens(self.next, worker.id if worker else 0)
            yield {"input_ids": row, "labels": row}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def is_ours(name):
    return name == "manifest.pb" or len(name.split("-", maxsplit=1)[0]) == 20


def files_for_others(directory):
    """The names that another program would read."""
    found = (os.path.relpath(it, directory) for it in Path(directory).rglob("*"))
    return sorted(it for it in found if not any(map(is_ours, Path(it).parts)))


def compare(directory, live, *, stop_at, same_files, closes_gap=False):
    """`live(life)` trains, and returns the weights' digest and what the callbacks were given.

    With `closes_gap`, the library alone is known not to end a resumed run as an unbroken one.
    """

    def broken(name, first, second):
        with contextlib.suppress(jobs.Interrupted):
            live(Life(directory / name, first, stop_at))
            raise AssertionError("it was not interrupted")
        return live(Life(directory / name, second, resume=True))[0]

    stock, ours = (live(Life(directory / str(it), it)) for it in (True, False))
    assert ours == stock
    files = files_for_others(directory / "True")
    assert files_for_others(directory / "False") == files
    for name in files:
        same_files(directory / "False" / name, directory / "True" / name)
    for step in (directory / "False").rglob("manifest.pb"):
        tc.verify(step.parent)

    alone = broken("alone", True, True)
    assert broken("taken out", False, True) == alone
    assert broken("resumed", False, False) == stock[0]
    assert broken("put in", True, False) in (alone, stock[0])
    assert jobs.IS_OLDEST or (alone != stock[0]) == closes_gap


def assert_same_contents(ours, stock):
    """Of what torch.load gives."""
    assert type(ours) is type(stock)
    if isinstance(stock, dict):
        assert list(ours) == list(stock)
        ours, stock = list(ours.values()), list(stock.values())
    if isinstance(stock, list | tuple):
        for one, other in zip(ours, stock, strict=True):
            assert_same_contents(one, other)
    elif torch.is_tensor(stock):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, check_stride=True)
    elif isinstance(stock, np.ndarray):
        assert np.array_equal(ours, stock)
    else:
        assert ours == stock
