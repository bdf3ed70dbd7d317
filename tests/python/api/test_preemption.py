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


def test_workers_that_a_signal_would_end_are_refused(path):
    run_python(
        """
        import pytest, torch, torchcairn as tc
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        with pytest.raises(tc.InvalidArgumentError, match="started before the manager"):
            tc.Manager(sys.argv[1], {}, save_on_sigterm=True)
        """,
        path,
    )


def test_a_signal_after_the_last_question_is_not_swallowed(path):
    result = run_python(
        """
        import signal, torchcairn as tc
        with tc.Manager(sys.argv[1], {}, every_steps=100, save_on_sigterm=True) as manager:
            manager.save(1)
            assert not manager.should_stop
            signal.raise_signal(signal.SIGTERM)
        """,
        path,
        check=False,
    )
    assert (result.returncode, tc.inspect(path / "1").step) == (143, 1), result.stderr


def test_multiprocessing_is_patched_only_while_a_manager_catches_signals(path):
    run_python(
        """
        import multiprocessing.util, pytest, torch, torchcairn as tc
        def starters():
            return multiprocessing.process.BaseProcess.start, multiprocessing.util.spawnv_passfds

        own = starters()
        with tc.Manager(sys.argv[1] + "/plain", {}):
            assert starters() == own
        with tc.Manager(sys.argv[1] + "/outer", {}, save_on_sigterm=True):
            tc.Manager(sys.argv[1] + "/inner", {}, save_on_sigterm=True).close()
            assert starters() != own
        assert starters() == own

        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        with pytest.raises(tc.InvalidArgumentError, match="started before the manager"):
            tc.Manager(sys.argv[1] + "/later", {}, save_on_sigterm=True)
        """,
        path,
    )


@pytest.mark.parametrize(
    ("loop", "code", "steps"),
    [
        ("for step in manager.epochs(5): train(step)", 143, [2]),
        ("for step in range(5): train(step); manager.save(step + 1)", 143, [3, 4, 5]),
        ("for step in manager.epochs(5): train(step); manager.should_stop", 0, [2]),
    ],
)
@pytest.mark.parametrize("ending", ["manager.close(); print('finished')", "pass"])
def test_a_preempted_job_does_not_pass_for_a_finished_one(path, loop, code, steps, ending):
    result = run_python(
        f"""
        import signal, torchcairn as tc
        def train(step):
            if step == 2: signal.raise_signal(signal.SIGTERM)
        manager = tc.Manager(sys.argv[1], {{}}, every_steps=100, save_on_sigterm=True)
        {loop}
        {ending}
        """,
        path,
        check=False,
    )
    assert result.returncode == code, result.stderr
    assert not (code and result.stdout)
    assert [it for it in tc.Manager(path, {}, read_only=True).steps() if it] == steps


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


def test_any_of_several_signals_counts_and_a_later_handler_runs_after_the_save(path):
    before = signal.getsignal(signal.SIGUSR2)
    signals, seen = [signal.SIGUSR1, signal.SIGUSR2], []
    try:
        with tc.Manager(path, {}, every_steps=100, save_on_signals=signals) as manager:
            signal.signal(signal.SIGUSR2, lambda *_: seen.append(manager.steps()))
            assert not manager.save(1)
            signal.raise_signal(signal.SIGUSR2)
            assert (manager.save(2), manager.should_stop, seen) == (True, True, [[2]])
        signal.raise_signal(signal.SIGUSR2)
        assert len(seen) == 2, "closing puts the later handler back"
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


def test_a_signal_after_the_last_save_is_not_swallowed(path):
    manager = tc.Manager(path, {}, every_steps=10, save_on_signals=signal.SIGUSR2)
    manager.save(1)
    signal.raise_signal(signal.SIGUSR2)
    with pytest.raises(SystemExit) as leaving:
        manager.close()
    assert (leaving.value.code, manager.steps()) == (128 + signal.SIGUSR2, [1])
