"""A manager that goes by `overhead`, while the bucket takes no data."""

import contextlib
import threading
import time

import torch

import torchcairn as tc


@contextlib.contextmanager
def holding_uploads(relay):
    is_open = threading.Event()

    def watch(data):
        if data.startswith(b"PUT") and b".safetensors" in data[:300]:
            assert is_open.wait(120)

    relay.watch = watch
    try:
        yield
    finally:
        is_open.set()


def saves_among(manager, steps):
    return [step for step in steps if time.sleep(0.002) or manager.save(step)]


def test_it_never_waits_for_a_busy_writer(relay, url):
    with tc.Manager(url, {"w": torch.ones(9)}, overhead=0.9) as manager:
        with holding_uploads(relay):
            assert manager.save(0, force=True)
            assert not saves_among(manager, range(1, 200))
            assert manager.last_commit is None
        manager.wait()
        assert saves_among(manager, range(200, 400))


def test_the_nodes_go_on_and_the_main_directory_takes_what_it_can(relay, url, tmp_path):
    with tc.Manager(url, {"w": torch.ones(9)}, overhead=0.9, node_directory=tmp_path) as manager:
        with holding_uploads(relay):
            step, saved = 0, []
            while len(saved) < 6:
                saved += saves_among(manager, [step := step + 1])
            while manager.last_commit.step != saved[-1]:
                time.sleep(0.001)
        manager.wait()
        manager.save(step + 1, force=True)
    assert tc.Manager(url, {}, read_only=True).steps() == [saved[0], step + 1]
