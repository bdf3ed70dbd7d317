"""A lost background save fails a process that has the library, but not the package."""

import pytest

from cpp_peer import run_peer
from helpers import LIBRARY, run_python


@pytest.mark.parametrize(
    ("how", "code"), [("handle", 1), ("manager", 1), ("static-manager", 1), ("heard", 0)]
)
def test_in_cpp(path, how, code):
    result = run_peer("lose-save", path, how, check=False)
    assert result.returncode == code, result.stderr
    assert ("background save failed" in result.stderr) == (code != 0)


def test_a_forked_child_does_not_inherit_the_loss(path):
    result = run_peer("lose-save", path, "fork", check=False)
    assert (result.returncode, result.stdout) == (1, "the child's status is 0\n")


@pytest.mark.parametrize(
    ("ending", "code"),
    [("", 1), ("sys.exit(7)", 7), ("sys.exit(256)", 1), ("_ctypes.dlclose(handles[0])", 1)],
)
def test_through_the_ops(path, ending, code):
    result = run_python(
        f"""
        import _ctypes, resource, threading, torch
        handles = []
        # On the main thread, a thread-local object would keep the library loaded.
        loader = threading.Thread(target=lambda: handles.append(_ctypes.dlopen(sys.argv[2])))
        loader.start()
        loader.join()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        torch.ops.torchcairn.save_async(sys.argv[1], {{"w": torch.ones(2**20)}})
        {ending}
        """,
        *(path, LIBRARY),
        check=False,
    )
    assert (result.returncode, result.stderr.count("background save failed")) == (code, 1)
