"""Signals as clusters send them: to every process of the job."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import preempted_job
import torchcairn as tc
from abilities import needs_torchscript
from helpers import run_python


@pytest.mark.parametrize(
    ("start_method", "number", "when"),
    [
        ("fork", signal.SIGTERM, "training"),
        ("fork", signal.SIGUSR1, "starting"),
        ("fork", signal.SIGTERM, "stateful"),
        ("fork", signal.SIGTERM, "early"),
        ("spawn", signal.SIGTERM, "training"),
        ("spawn", signal.SIGUSR1, "starting"),
        ("forkserver", signal.SIGTERM, "starting"),
        ("forkserver", signal.SIGUSR1, "training"),
    ],
)
def test_training_outlives_a_signal_to_its_whole_group(path, start_method, number, when):
    command = [sys.executable, preempted_job.__file__, path, start_method, str(int(number)), when]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "ready\n", job.stderr.read()
            os.killpg(job.pid, number)
            _, errors = job.communicate("sent\n", timeout=120)
        finally:
            job.kill()
    assert (job.returncode, tc.inspect(path / "7").step) == (0, 7), errors
    assert ("started before the manager" in errors) == (when == "early")


def test_a_process_can_still_end_its_own_children(path):
    run_python(
        """
        import multiprocessing, signal, time, torchcairn as tc
        with tc.Manager(sys.argv[1], {}, save_on_sigterm=True):
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=time.sleep, args=(500,))
                child.start()
                child.terminate()
                child.join(120)
                assert child.exitcode == -signal.SIGTERM, (method, child.exitcode)
        """,
        path,
    )


def test_any_of_several_signals_counts_and_a_later_handler_is_noticed(path, caplog):
    before = signal.getsignal(signal.SIGUSR2)
    signals = [signal.SIGUSR1, signal.SIGUSR2]
    try:
        with tc.Manager(path, {}, every_steps=100, save_on_signals=signals) as manager:
            signal.signal(signal.SIGUSR2, lambda *_: caplog.clear())
            assert not manager.save(1)
            signal.raise_signal(signal.SIGUSR1)
            assert (manager.save(2), manager.should_stop) == (True, True)
        assert caplog.text.count(f"has taken over signal {int(signal.SIGUSR2)}") == 1
        signal.raise_signal(signal.SIGUSR2)
        assert not caplog.text, "closing leaves the later handler in place"
    finally:
        signal.signal(signal.SIGUSR2, before)


@pytest.mark.parametrize("signals", [signal.SIGKILL, [signal.SIGSEGV], 0, 99, "SIGUSR1", True])
def test_what_cannot_be_waited_for_is_refused(path, signals):
    with pytest.raises(tc.InvalidArgumentError, match="save_on_signals"):
        tc.Manager(path, {}, save_on_signals=signals)


@needs_torchscript
def test_a_scripted_manager_takes_signals_too(path):
    manager = torch.classes.torchcairn.Manager(
        str(path), every_steps=100, save_on_signals=[int(signal.SIGUSR1)]
    )
    assert not manager.save(1, [torch.ones(1)])
    signal.raise_signal(signal.SIGUSR1)
    assert (manager.save(2, [torch.ones(1)]), manager.should_stop()) == (True, True)
    manager.close()


def test_a_signal_is_answered_although_an_earlier_save_has_failed(path):
    result = run_python(
        """
        import resource, signal, torch, torchcairn as tc
        options = {"save_on_sigterm": True, "every_steps": 10}
        with tc.Manager(sys.argv[1], {"x": torch.ones(9000)}, **options) as manager:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
            manager.save(10)
            assert manager.steps() == []
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.raise_signal(signal.SIGTERM)
            assert manager.save(11) and manager.should_stop
        assert manager.steps() == [11]
        """,
        path,
    )
    assert "an earlier background save failed" in result.stderr


def test_a_signal_after_the_last_save_is_logged(path, caplog):
    with tc.Manager(path, {}, save_on_signals=signal.SIGUSR2) as manager:
        manager.save(1)
        signal.raise_signal(signal.SIGUSR2)
    assert "was not acted on" in caplog.text
