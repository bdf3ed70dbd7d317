"""Objects that are called from several threads, and from signal handlers."""

import contextlib
import functools
import itertools
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchcairn as tc
from abilities import needs_torchscript
from helpers import small_model, train


def manager_calls(path):
    manager = tc.Manager(path, {"x": torch.ones(100_000)}, keep_last=2, metric="loss", overlap=True)
    steps = itertools.count()

    def check():
        manager.close()
        tc.verify(manager.path(manager.latest_step()))
        assert len(manager.steps()) == 2

    return check, [
        *[lambda: manager.save(next(steps), {"loss": 1})] * 3,
        lambda: manager.report({"other": 1}),
        lambda: (manager.should_stop, manager.recovery),
        manager.restore,
        manager.steps,
        manager.best_step,
        manager.wait,
    ]


def scripted_manager_calls(path):
    manager = torch.classes.torchcairn.Manager(str(path), keep_last=2)
    state, steps = [torch.ones(100_000)], itertools.count()

    def save():
        try:
            manager.save(next(steps), state)
        except RuntimeError as error:
            raise tc.InvalidArgumentError(str(error)) from error

    def check():
        manager.close()
        assert len(manager.steps()) == 2

    return check, [save, save, lambda: manager.restore(state), manager.status, manager.wait]


def checkpoint_calls(path):
    checkpoint = tc.Checkpoint(model=small_model())
    saved = [checkpoint.save(path / "ck")]

    def check():
        assert len(set(saved)) == len(saved) == checkpoint.save_counter
        assert all(f"-{tc.load(each)['save_counter']}" in each for each in saved)

    return check, [
        lambda: saved.append(checkpoint.save(path / "ck")),
        lambda: checkpoint.write(path / "plain"),
    ]


def status_calls(path):
    tc.save(path, {f"t{i}": torch.ones(3) for i in range(200)})
    checkpoint = tc.Checkpoint()
    status, numbers = checkpoint.read(path), itertools.count()

    def check():
        assert len(status.drop_pending().restored) + len(status.unused) == 200
        assert status.restored

    return check, [
        lambda: setattr(checkpoint, f"t{next(numbers)}", torch.zeros(3)),
        lambda: (status.pending, repr(status)),
    ]


def handle_calls(path):
    model = small_model()
    handles = [tc.save_async(path, model, overlap=True)]

    def on_latest(method):
        getattr(handles[-1], method)()

    def check():
        handles[-1].wait()
        tc.verify(path)

    return check, [
        lambda: handles.append(tc.save_async(path, model, overlap=True)),
        *(functools.partial(on_latest, name) for name in ("wait", "wait_for_snapshot", "done")),
    ]


OBJECTS = [
    manager_calls,
    pytest.param(scripted_manager_calls, marks=needs_torchscript),
    checkpoint_calls,
    status_calls,
    handle_calls,
]


def call_or_be_refused(call):
    try:
        call()
    except tc.InvalidArgumentError as error:
        if not any(reason in str(error) for reason in ("has interrupted", "already. Call restore")):
            raise


@pytest.mark.parametrize("make", OBJECTS)
def test_threads(path, make):
    check, calls = make(path)

    def work(seed):
        for call in random.Random(seed).choices(calls, k=60):
            call_or_be_refused(call)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    check()


@contextlib.contextmanager
def interruptions(handle):
    """Calls `handle` from a signal handler, a millisecond after it last returned."""
    is_on = True

    def on_timer(*_):
        if is_on:
            handle()
            signal.setitimer(signal.ITIMER_REAL, 0.001)

    before = signal.signal(signal.SIGALRM, on_timer)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    try:
        yield
    finally:
        is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("make", OBJECTS)
def test_signal_handlers(path, make):
    check, calls = make(path)
    choices = random.Random(0)
    with interruptions(lambda: call_or_be_refused(choices.choice(calls))):
        for call in random.Random(1).choices(calls, k=100):
            call_or_be_refused(call)
    check()


def test_a_handler_cannot_save_what_is_half_restored_but_can_close(path):
    class Interrupted:
        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, _):
            with pytest.raises(tc.InvalidArgumentError, match=r"middle of a save.*set a flag"):
                manager.save(2)
            manager.close()

    manager = tc.Manager(path, Interrupted())
    manager.save(1)
    assert (manager.restore(), manager.steps()) == (1, [1])


def test_waiting_on_a_thread_beside_optimizer_steps(path):
    model = small_model()
    model.ballast = torch.nn.Parameter(torch.ones(2_000_000))
    optimizer = torch.optim.SGD(model.parameters())
    with ThreadPoolExecutor(1) as pool:
        for step in range(20):
            waited = pool.submit(tc.save_async(path, model, overlap=True).wait)
            train(model, optimizer, [step])
            waited.result()
