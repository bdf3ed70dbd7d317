"""What an installed package holds. tools/test-install runs this for each way to install."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import torch

import torchcairn as tc

PACKAGE = Path(tc.__file__).parent
PROGRAMS = [*PACKAGE.glob("lib/*.so*"), PACKAGE / "bin" / "torchcairn"]


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_command_is_on_the_path(tmp_path):
    tc.save(tmp_path / "saved", {"weight": torch.ones(3)})
    assert tc.__version__ in output_of("torchcairn", "--version")
    assert "weight" in output_of("torchcairn", "show", tmp_path / "saved")


def test_the_types_are_there():
    assert (PACKAGE / "py.typed").exists()
    assert (PACKAGE / "_native" / "classes.pyi").exists()


def test_the_metadata_states_the_oldest_torch():
    assert "torch>=2.9" in metadata.requires("torchcairn")


def test_nothing_is_sought_where_the_build_was():
    for program in PROGRAMS:
        paths = re.findall(r"r(?:un)?path: \[(.*)\]", output_of("readelf", "-d", program))
        for path in ":".join(paths).split(":"):
            assert path.startswith(("$ORIGIN", str(PACKAGE.parent))), program


def test_the_libraries_come_along_under_names_of_their_own():
    core = next(PACKAGE.glob("lib/libtorchcairn_core.so"), PACKAGE / "lib" / "libtorchcairn.so")
    needed = output_of("ldd", core)
    assert "not found" not in needed
    for name in ("protobuf-lite", "snappy", "crc32c", "zstd"):
        assert re.search(rf"{re.escape(str(PACKAGE))}/\S*libtorchcairn-{name}.so", needed)
    symbols = output_of("nm", "--dynamic", core).split()
    borrowed = [it for it in symbols if re.match(r"_ZNK?(6google|6snappy|6crc32c)", it)]
    assert borrowed
    assert all(symbol.endswith(".torchcairn") for symbol in borrowed)


@pytest.mark.parametrize(
    "name",
    [
        "cli11",
        "fmt",
        "libcrc32c",
        "libprotobuf",
        "nlohmann_json",
        "pytorch",
        "snappy",
        "xxhash",
        "zstd",
    ],
)
def test_each_library_has_its_notice(name):
    notices = (PACKAGE / "share" / "torchcairn" / "notices" / name).iterdir()
    assert any("Copyright" in notice.read_text() for notice in notices)
