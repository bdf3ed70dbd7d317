"""How a process gets the binding for its torch, and what it is told when there is none."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torchcairn as tc
from cpp_peer import run_program
from helpers import LIBRARY, ROOT, run_python

PACKAGE = Path(tc.__file__).parent
MINOR = ".".join(torch.__version__.split(".")[:2])
BINDING = f"libtorchcairn_torch{MINOR}.so"

LOAD_AND_CARRY_ON = """
    import ctypes, torch
    ctypes.CDLL(sys.argv[1])
    print(hasattr(torch.ops.torchcairn, "tensor_keys"))
"""


@pytest.fixture
def selector(tmp_path):
    """The wheel's libtorchcairn.so. A build for one torch makes it only for these tests."""
    if (PACKAGE / "lib" / BINDING).exists():
        return LIBRARY
    shutil.copytree(PACKAGE / "lib", tmp_path / "lib")
    (tmp_path / "lib" / LIBRARY.name).rename(tmp_path / "lib" / BINDING)
    built = ROOT / "build/plugin/binding/libselector_under_test.so"
    return Path(shutil.copy(built, tmp_path / "lib" / LIBRARY.name))


def test_the_selector_registers_the_ops_even_through_a_link(selector, tmp_path):
    (tmp_path / "link.so").symlink_to(selector)
    result = run_python(LOAD_AND_CARRY_ON, tmp_path / "link.so")
    assert result.stdout == "True\n"
    assert "torchcairn" not in result.stderr


@pytest.mark.parametrize("order", [1, -1])
def test_the_library_and_the_package_share_one_binding(order, tmp_path):
    ways = ["torch.ops.load_library(sys.argv[1])", "import torchcairn as tc"][::order]
    lines = ["import torch", *ways, "tc.save(sys.argv[2], {'a': torch.ones(1)})"]
    lines.append("print(torch.ops.torchcairn.tensor_keys(sys.argv[2]))")
    result = run_python("\n".join(lines), LIBRARY, tmp_path / "saved")
    assert result.stdout == "['a']\n"
    assert "torchcairn" not in result.stderr


def test_the_selector_finds_libtorch_if_the_process_has_none(selector):
    code = "import ctypes; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    assert BINDING in run_python(code, selector).stdout


def test_the_selector_says_so_if_it_has_no_binding_for_this_libtorch(selector, tmp_path):
    future, source = tmp_path / "libtorch_cpu.so", tmp_path / "future.c"
    source.write_text("long aoti_torch_abi_version(void) { return 9L << 56 | 1L << 48; }")
    compiler = os.environ.get("CC", "cc")
    run_program(compiler, "-shared", "-fPIC", f"-Wl,-soname,{future.name}", source, "-o", future)
    code = "import ctypes; ctypes.CDLL(sys.argv[1]); ctypes.CDLL(sys.argv[2]); print('alive')"
    result = run_python(code, future, selector)
    assert result.stdout == "alive\n"
    assert result.stderr.count("torchcairn registered no ops: it was built for LibTorch") == 1
    assert re.search(rf"LibTorch .*{MINOR}.* but this is 9\.1\.", result.stderr)


def test_the_selector_says_so_if_its_binding_was_left_behind(selector, tmp_path):
    result = run_python(LOAD_AND_CARRY_ON, shutil.copy(selector, tmp_path))
    assert result.stdout == "False\n"
    assert f"{BINDING}: cannot open" in result.stderr


def import_error(directory, torch_version, installer="pip", origin=None):
    """The message of the import, had the package been installed in that way."""
    record = directory / "torchcairn-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torchcairn\nVersion: 0\n")
    (record / "INSTALLER").write_text(installer + "\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    code = f"import torch; torch.__version__ = {torch_version!r}; import torchcairn"
    errors = run_python(code, cwd=directory, check=False).stderr
    assert errors.count("Error:") == 1
    return errors[errors.index("ImportError: ") :]


GIT = {"url": "file:///some where", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (None, f"torchcairn=={tc.__version__}"),
        ({"url": "file:///a.whl", "archive_info": {}}, f"torchcairn=={tc.__version__}"),
        ({"url": "file:///checkout", "dir_info": {}}, "file:///checkout"),
        (GIT, "git+file:///some where@abc"),
    ],
)
def test_a_later_torch_gets_the_command_that_builds_its_binding(origin, source, tmp_path):
    message = import_error(tmp_path, "2.99.0a0+git1234", origin=origin)
    assert MINOR in message
    assert "but this is torch 2.99.0a0+git1234" in message
    command = shlex.split(message.splitlines()[-1])
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert command[-3:] == ["--no-binary", "torchcairn", source]


def test_the_command_is_uvs_if_uv_installed_the_package(tmp_path):
    command = import_error(tmp_path, "3.0.0", installer="uv", origin=GIT).splitlines()[-1]
    assert f"TORCHCAIRN_TORCH_PYTHON={sys.executable} uv pip install --python" in command


def test_too_old_a_torch_is_not_sent_to_build(tmp_path):
    message = import_error(tmp_path, "2.6.0+cu124")
    assert "needs torch 2.9 or later" in message
    assert message.rstrip().endswith("pip install --upgrade torch")
