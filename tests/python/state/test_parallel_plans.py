"""One run moves through every kind of parallelism."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecision

import torchcairn as tc
from helpers import assert_same
from language_models import Experts, FeedForward, LanguageModel, tokens
from parallel_plans import fsdp1, gathered, parallel_state, train
from ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")

MOVES = [
    ("ddp", 2),
    ("zero", 3),
    ("fsdp1", 2),
    ("fsdp1 with original parameters", 3),
    ("fsdp2", 3),
    ("hsdp", 4),
    ("fsdp2 with tp", 6),
    ("experts", 3),
    ("pipeline", 2),
    ("fsdp1", 3),
    ("fsdp1 without shards", 2),
    ("zero", 2),
]


def new_state(plan, seed, feed_forward=FeedForward):
    torch.manual_seed(seed)
    return parallel_state(plan, LanguageModel(feed_forward))


def assert_is_stored(state, path):
    loaded, (parameters, slots) = tc.load(path), gathered(state)
    assert_same(parameters, dict(loaded["model"]))
    assert_same({f"model.{name}": it for name, it in slots.items()}, loaded["opt"]["state"])
    assert state["scheduler"].state_dict() == loaded["scheduler"]
    assert state["opt"].param_groups[0]["lr"] == loaded["opt"]["param_groups"][0]["lr"]


def move(_rank, plan, number, feed_forward, path):
    state = new_state(plan, number, feed_forward)
    if number > 0:
        tc.restore(path, state, group=dist.group.WORLD if plan == "pipeline" else None)
        assert_is_stored(state, path)
    train(plan, state, [number])
    dist.barrier()
    tc.save(path, state, check_replicas=True)
    assert_is_stored(state, path)


@pytest.mark.parametrize("feed_forward", [FeedForward, Experts])
def test_a_run_moves_through_every_plan(path, feed_forward):
    moves = [it for it in MOVES if it[0] != "experts" or feed_forward is Experts]
    if torch.__version__ < "2.10":  # In gloo, its pipelines abort.
        moves = [it for it in moves if it[0] != "pipeline"]
    for number, (plan, size) in enumerate(moves):
        run_ranks(size, move, plan, number, feed_forward, path)
    tc.restore(path, moved := new_state("plain", 99, feed_forward))
    assert_is_stored(moved, path)
    train("plain", stayed := new_state("plain", 0, feed_forward), range(len(moves)))
    torch.testing.assert_close(gathered(moved), gathered(stayed), rtol=1e-2, atol=1e-3)


@contextlib.contextmanager
def no_collectives():
    """One of ours could get in between those of the training, and leave a rank waiting."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    yield
    assert dist.group.WORLD._get_sequence_number_for_group() == before


def continue_exactly(_rank, plan, path):
    first, second = new_state(plan, 0), new_state(plan, 1)
    train(plan, first, range(2))
    with no_collectives():
        tc.save_async(path, dict(reversed(first.items())), overlap=True).wait()
    train(plan, first, range(2, 4))
    for _ in ("fresh", "used"):
        with torch.no_grad():
            second["model"](tokens(0))  # FSDP then holds on to whole parameters.
        with no_collectives():
            tc.restore(path, dict(reversed(second.items())))
        train(plan, second, range(2, 4))
        assert_same(gathered(second), gathered(first))
    tc.save(path, second, check_replicas=True)


@pytest.mark.parametrize("plan", ["zero", "fsdp1", "fsdp1 with original parameters", "fsdp2"])
def test_it_continues_exactly(path, plan):
    run_ranks(3, continue_exactly, plan, path)


def count_slots(_rank, path):
    tc.restore(path, state := new_state("zero", 1))
    return len(state["opt"].optim.state)


def test_a_rank_of_zero_gets_only_its_own_slots(path):
    train("plain", saved := new_state("plain", 0), [0])
    tc.save(path, saved)
    assert sum(run_ranks(2, count_slots, path)) == len(saved["opt"].state)


def unusual(seed, *, hooked):
    torch.manual_seed(seed)
    model = LanguageModel(FeedForward)
    model.output.weight = model.embedding.weight
    model.norm.register_buffer("seen", torch.full((3,), float(seed)))
    if hooked:
        model.layers["0"].attention.register_load_state_dict_pre_hook(lambda *_: None)
    return model


def round_trip_unusual(_rank, path, hooked):
    mixed = MixedPrecision(buffer_dtype=torch.float64)
    first, second = (fsdp1(unusual(it, hooked=hooked), mixed_precision=mixed) for it in (1, 2))
    first.state_dict()  # Converts its buffers, as a step would.
    tc.save(path, first)
    tc.restore(path, second)
    assert_same(second.state_dict(), first.state_dict())
    tc.restore(path, first)


@pytest.mark.parametrize("hooked", [False, True])
def test_fsdp1_with_ties_hooks_and_converted_buffers(path, hooked):
    run_ranks(2, round_trip_unusual, path, hooked)
    tc.restore(path, plain := unusual(3, hooked=hooked))
    assert_same(plain.state_dict(), unusual(1, hooked=hooked).state_dict())
