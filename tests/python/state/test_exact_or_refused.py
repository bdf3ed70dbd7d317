"""Seeded states with ties, views, attributes and differences between ranks.

A strict restore must give every rank what it had, or raise and change nothing.
"""

import collections
import dataclasses
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchcairn as tc
from helpers import tensor_bytes
from ranks import record_warnings, run_ranks

SEEDS = range(int(os.environ.get("TORCHCAIRN_SEEDS", "150")))


@dataclasses.dataclass
class Record:
    field: object


class Counted(dict):
    pass


class Tagged(torch.Tensor):
    pass


class Clipped(torch.optim.SGD):
    pass


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


class Opaque:
    pass


class Maker:
    """The seed alone decides the outline. `life` tells the saved state from the live one."""

    def __init__(self, seed, rank, life):
        self.dice = random.Random(seed)
        self.rank, self.life = rank, life
        self.tensors = []
        self.is_regular = True  # Whether the restore has no excuse to refuse it.
        self.differs = False

    def number(self):
        """It is the same on all ranks, on some, or on none."""
        base, spread = self.dice.randrange(1000), self.dice.choice([0, 0, 0, 0, 0, 1, 2])
        self.differs |= spread > 0
        return base + 1000 * self.life + (self.rank // spread if spread else 0)

    def new_tensor(self):
        shape = self.dice.choice([(), (3,), (4, 6), (4, 6), (70, 90)])
        dtype = self.dice.choice([torch.float32, torch.float32, torch.int64, torch.int16])
        tensor = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype) + self.life
        tensor.view(-1)[self.dice.randrange(tensor.numel())] = self.number()
        self.tensors.append(tensor)
        return tensor

    def tensor(self):
        choice = self.dice.randrange(10)
        if choice > 3 or not self.tensors:
            return self.new_tensor()
        other = self.dice.choice(self.tensors)
        if choice == 0 or other.ndim < 2:
            return other
        if choice == 1:
            return self.dice.choice([other.T, other[1], other[:, ::2], other.view(-1)[2:9]])
        # These differ between the saved state and the live one, or between ranks.
        self.is_regular = False
        self.differs = True
        row = self.life if choice == 2 else self.rank
        return other[row] if self.dice.randrange(2) or row else other[row].clone()

    def count(self):
        """How many items something has that is restored whole."""
        return self.number() % 3

    def loose(self):
        """What only a receiver can take."""
        count = self.count()
        return self.dice.choice(
            [
                {f"file{it + count}": it for it in range(count)},
                collections.OrderedDict((str((it + count) % 3), it) for it in range(3)),
                [torch.full((it + 1,), count) for it in range(count)],
                [torch.zeros(count), None, count][count],
                {"deep": [{"n": count}] * 1, "same": 1},
            ]
        )

    def attribute(self):
        choice = self.dice.randrange(25)
        self.is_regular &= choice > 0
        if choice == 0:
            return Opaque()
        return self.loose() if choice < 8 else self.number()

    def trained(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        for tensor in model.state_dict().values():
            tensor.fill_(self.number() if self.dice.randrange(4) == 0 else self.life)
        if self.dice.randrange(2):
            model[2].weight = model[0].weight
        optimizer = Clipped(model.parameters(), momentum=0.9)
        optimizer.norms, optimizer.report = self.attribute(), lambda: None
        for parameter in model.parameters():
            slot = torch.full_like(parameter, self.life)
            if self.dice.randrange(6) > 0 or self.number() % 2:
                optimizer.state[parameter]["momentum_buffer"] = slot
        return {"model": model, "optimizer": optimizer}

    def with_attribute(self, thing):
        thing.extra = self.attribute()
        return thing

    def tagged(self):
        tensor = torch.full((2,), self.number()).as_subclass(Tagged)
        tensor.tag = self.number()
        return tensor

    def thing(self, depth):
        leaves = [
            *(self.tensor, self.tensor, self.tensor, self.number, self.tagged, self.trained),
            lambda: torch.Generator().manual_seed(self.number()),
            lambda: random.Random(self.number()),
            lambda: Holder(self.loose()),
            lambda: tc.Value(self.loose()),
        ]
        containers = [
            lambda: self.dict(depth + 1),
            lambda: [self.thing(depth + 1), self.new_tensor()],
            lambda: self.with_attribute(Record(self.thing(depth + 1))),
            lambda: self.with_attribute(Counted(self.dict(depth + 1))),
        ]
        return self.dice.choice(leaves + containers * (depth < 2))()

    def dict(self, depth=0):
        return {name: self.thing(depth) for name in "abcd"[: self.dice.randint(1, 4)]}


def picture(thing):  # noqa: PLR0911 - One for each sort.
    """All that there is to it, as plain values. It does not ask torchcairn what that is."""
    own = {name: it for name, it in getattr(thing, "__dict__", {}).items() if name != "report"}
    if isinstance(thing, torch.Tensor):
        return type(thing).__name__, thing.dtype, thing.shape, tensor_bytes(thing), own
    if isinstance(thing, nn.Module):
        return picture(dict(thing.state_dict()))
    if isinstance(thing, torch.optim.Optimizer):
        slots = dict(sorted(thing.state_dict()["state"].items()))
        return picture([slots, thing.state_dict()["param_groups"], thing.norms])
    if isinstance(thing, torch.Generator | random.Random):
        is_pythons = isinstance(thing, random.Random)
        return "generator", thing.getstate() if is_pythons else tensor_bytes(thing.get_state())
    if isinstance(thing, dict):
        return type(thing), [(name, picture(it)) for name, it in [*thing.items(), *own.items()]]
    if isinstance(thing, list):
        return [picture(it) for it in thing]
    return (type(thing), picture(own)) if own else None if type(thing) is Opaque else thing


def save_all(rank, folder):
    refused = set()
    for seed in SEEDS:
        maker = Maker(seed, rank, life=0)
        state = maker.dict()
        try:
            # Every other save follows the plan of one whose ranks agreed more.
            if seed % 2:
                tc.save(folder / str(seed), Maker(seed, 0, life=0).dict())
            if seed % 3:
                tc.save_async(folder / str(seed), state, overlap=seed % 3 == 1).wait()
            else:
                tc.save(folder / str(seed), state)
        except tc.UnsupportedError as error:
            assert "Opaque" in str(error), seed  # noqa: PT017
            refused.add(seed)
    return refused


def restore_all(rank, folder, saved_size, refused):
    """Says which states it was given back."""
    warnings, restored = record_warnings(), set()
    is_same_job = dist.get_world_size() == saved_size
    for seed in sorted({*SEEDS} - refused):
        maker = Maker(seed, rank, life=1)
        live = maker.dict()
        before = picture(live)
        try:
            tc.restore(folder / str(seed), live, atomic=seed % 5 == 0).assert_consumed()
        except tc.MismatchError as error:
            assert not maker.is_regular or (maker.differs and not is_same_job), f"{seed}: {error}"  # noqa: PT017
            assert picture(live) == before, seed
            continue
        had = [picture(Maker(seed, it, life=0).dict()) for it in range(saved_size)]
        if is_same_job:
            assert picture(live) == had[rank], seed
        else:
            assert is_resized(picture(live), had, before, rank), seed
        restored.add(seed)
    assert warnings() == []
    return restored


def is_resized(now, had, before, rank, name=""):
    """What the ranks agreed on, rank 0's buffers, and a rank's own or live generators."""
    if all(it == had[0] for it in had):
        return now == had[0]
    if name.startswith(("1.running", "1.num_batches")):
        return now == had[0]
    if type(now) is tuple and now[0] == "generator":
        return now == (had[rank] if rank < len(had) else before)
    sequences = [now, before, *had]
    if not all(type(it) in (list, tuple) and len(it) == len(now) for it in sequences):
        return False
    name = now[0] if type(now[0]) is str else ""
    return all(
        is_resized(new, old, live, rank, name) for new, live, *old in zip(*sequences, strict=True)
    )


@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_rank_gets_what_it_had_or_a_refusal(tmp_path, size):
    refused, *others = run_ranks(size, save_all, tmp_path)
    assert all(it == refused for it in others)
    for new_size in (size, size % 3 + 1):
        restored = set.intersection(*run_ranks(new_size, restore_all, tmp_path, size, refused))
        assert len(restored) > len(SEEDS) * (0.6 if new_size == size else 0.15)
