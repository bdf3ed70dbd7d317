"""Real processes that are killed, or that save to one path at once."""

import itertools
import random
import signal
import time

import torch

import torchcairn as tc
from ranks import CONTEXT


def numbered(number):
    """12 MB in several files, all of which tell the number."""
    return {"number": number, "tensors": [torch.full((1_000_000,), number) for _ in range(3)]}


def number_of(state):
    assert all((tensor == state["number"]).all() for tensor in state["tensors"])
    return state["number"]


def saves_in(path):
    return {entry.name[:20] for entry in path.iterdir()} - {"manifest.pb"}


def save_until_killed(path, first, saved):
    torch.set_num_threads(1)
    for number in itertools.count(first):
        save = tc.save if number % 2 else lambda *given: tc.save_async(*given).wait()
        save(path, numbered(number))
        saved.send(number)


def test_40_kills_during_an_overwrite_each_leave_the_last_save_or_the_next(path):
    moments = random.Random(0)
    interrupted = 0
    for first in range(0, 40_000, 1000):
        ours, theirs = CONTEXT.Pipe(duplex=False)
        process = CONTEXT.Process(target=save_until_killed, args=(path, first, theirs))
        process.start()
        theirs.close()
        returned = ours.recv()
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        try:
            while True:
                returned = ours.recv()
        except EOFError:
            pass
        tc.verify(path)
        assert number_of(tc.load(path)) in (returned, returned + 1)
        interrupted += any(path.glob("*.pending"))
    assert interrupted > 0, "no kill came in the middle of a save"

    tc.save(path, numbered(0))
    assert len(saves_in(path)) == 1


def save_as_a_rival(path, numbers, start, results):
    torch.set_num_threads(1)
    committed = []
    start.wait()
    for number in numbers:
        try:
            tc.save(path, numbered(number), assets={"number": number})
            committed.append(number)
        except tc.ConflictError:
            pass
    results.put(committed)


def test_two_rival_writers_and_a_reader(path):
    tc.save(path, numbered(0))
    start, results = CONTEXT.Barrier(3), CONTEXT.SimpleQueue()
    writers = [
        CONTEXT.Process(target=save_as_a_rival, args=(path, range(first, 121, 2), start, results))
        for first in (1, 2)
    ]
    for writer in writers:
        writer.start()
    start.wait(timeout=300)
    seen = set()
    try:
        while any(writer.is_alive() for writer in writers):
            seen.add(number_of(tc.load(path)))
            tc.verify(path)
    finally:
        for writer in writers:
            writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0], "only ConflictError may stop a save"

    first, second = results.get(), results.get()
    assert len(first) + len(second) < 120, "the writers never met"
    assert seen <= {0, *first, *second}, "a save that failed was never visible"
    assert number_of(tc.load(path)) in (first[-1:] + second[-1:])
    assert len(saves_in(path)) == 1
