"""save_async()."""

import copy
import os
import resource
import signal
import threading

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, run_python, small_model, train
from ranks import CONTEXT, run_ranks


def test_the_snapshot_is_taken_before_it_returns(path):
    state = {"x": torch.zeros(2000, 1000).T, "log": [1]}
    for number in range(5):
        handle = tc.save_async(path, state, store_as={"x": torch.float16})
        state["x"].fill_(number + 1)
        state["log"].append(number)
    handle.wait()
    assert handle.done()
    assert_same(tc.load(path), {"x": torch.full((1000, 2000), 4.0), "log": [1, 0, 1, 2, 3]})


def test_a_blocking_save_commits_after_an_earlier_background_one(path):
    handle = tc.save_async(path, torch.ones(4_000_000))
    tc.save(path, "last")
    assert handle.done()
    assert tc.load(path) == "last"


LIMIT_FILES = """
        import pytest, resource, torch, torchcairn as tc
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        path, large = sys.argv[1], torch.ones(2**20)
"""


def test_a_failure_is_raised_by_the_wait_or_the_next_save_or_at_exit(path):
    result = run_python(
        LIMIT_FILES
        + """
        handle = tc.save_async(path, large)
        for _ in range(2):
            with pytest.raises(tc.StorageError):
                handle.wait()
        tc.save(path, 1)
        tc.save_async(path, large)
        with pytest.raises(tc.StorageError, match="an earlier background save failed"):
            tc.save(path, 2)
        tc.save(path, 3)
        tc.save_async(path, large)
        """,
        path,
        check=False,
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "background save failed" in result.stderr
    assert tc.load(path) == 3


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("manager.save(1)", 1),
        ("manager.save(1); del manager", 1),
        ("manager.save(1); sys.exit(7)", 7),
        ("late.append(lambda: tc.save_async(path + '-late', large))", 1),
        ("manager.save(1); pytest.raises(tc.StorageError, manager.wait)", 0),
    ],
)
def test_a_failure_first_seen_at_exit_fails_the_process_after_its_handlers(path, ending, code):
    result = run_python(
        """
        import atexit
        late = [lambda: print("an exit handler ran")]
        atexit.register(lambda: [work() for work in late])"""
        + LIMIT_FILES
        + f"""
        manager = tc.Manager(path, large)
        {ending}
        """,
        path,
        check=False,
    )
    assert (result.returncode, result.stdout) == (code, "an exit handler ran\n"), result.stderr
    assert result.stderr.count("background save failed") == (code != 0)


def fail_in_the_background(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    tc.save_async(path, torch.ones(2**20))


def test_so_it_does_in_a_process_that_multiprocessing_has_forked(path):
    process = CONTEXT.Process(target=fail_in_the_background, args=(path,))
    process.start()
    process.join()
    assert process.exitcode == 1


def test_exit_waits_and_forked_children_do_not(path):
    run_python(
        """
        import os, warnings, torch, torchcairn as tc
        warnings.simplefilter("ignore")
        large = torch.arange(20_000_000)
        tc.save_async(sys.argv[1], large)
        assert sum(torch.utils.data.DataLoader(range(8), num_workers=2)) == 28
        tc.save_async(sys.argv[1], large)
        if os.fork() == 0:
            tc.save_async(sys.argv[1] + "-child", torch.arange(3))
            sys.exit()
        assert os.wait()[1] == 0
        tc.save_async(sys.argv[1], large + 1)
        """,
        path,
    )
    assert torch.equal(tc.load(path), torch.arange(20_000_000) + 1)
    assert tc.load(f"{path}-child").tolist() == [0, 1, 2]


def test_memory_does_not_grow_from_save_to_save():
    run_python(
        """
        import os, tempfile, torch, torchcairn as tc
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
        state = [torch.ones(2**20) for _ in range(64)]
        sizes = []
        with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
            for _ in range(30):
                tc.save_async(path, state).wait()
                sizes.append(resident())
        assert sizes[-1] - sizes[1] < 8 * 2**20, sizes
        """
    )


def interrupt(rank, path):
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            tc.save(path, 1)
        tc.save(path, 2, local=True)


def test_ctrl_c_interrupts_a_wait(path):
    run_ranks(2, interrupt, path)
    assert tc.load(path) == 2


def test_an_overlapped_snapshot_holds_the_next_step_back(tmp_path):
    model = small_model()
    model.ballast = torch.nn.Parameter(torch.ones(8_000_000))
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "opt": optimizer}
    expected = []
    for step in range(3):
        expected.append(copy.deepcopy(model.state_dict()))
        handle = tc.save_async(tmp_path / str(step), state, overlap=True)
        train(model, optimizer, [step])
        handle.wait_for_snapshot()
        model.ballast.data += 1
    handle.wait()
    for step in range(3):
        assert_same(tc.load(tmp_path / str(step))["model"], expected[step])


def test_a_change_during_an_overlapped_snapshot_commits_nothing(path):
    model = torch.nn.ParameterList([torch.ones(30_000_000), torch.ones(1)])
    tc.save(path, "old")
    handle = tc.save_async(path, model, overlap=True)
    with torch.no_grad():
        while not handle.done():
            model[1] += 1
    with pytest.raises(tc.ConflictError, match="'1' changed while it was being copied"):
        handle.wait()
    assert tc.load(path) == "old"


def test_a_failure_that_a_dropped_torchscript_manager_logs_fails_the_exit(path):
    result = run_python(
        """
        import resource, torch, torchcairn
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        torch.classes.torchcairn.Manager(sys.argv[1]).save(1, {"w": torch.ones(9000)})
        """,
        path,
        check=False,
    )
    assert (result.returncode, "last background save failed" in result.stderr) == (1, True)
