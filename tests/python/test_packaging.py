"""The parts of the build that can be tried in a second. `./dev test-install` tries the whole."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import tomllib

import torchcairn as tc
from helpers import ROOT


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result


def run_cmake(directory, script, **options):
    (directory / "script.cmake").write_text(f"cmake_minimum_required(VERSION 3.25)\n{script}")
    return run("cmake", "-P", directory / "script.cmake", **options).stderr.strip()


def test_the_extra_asks_for_the_companion_of_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["remote"] == [f"torchcairn-remote=={tc.__version__}"]


def test_the_wheel_serves_every_torch_from_the_lower_bound_on():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "tools/wheel/torch-versions.txt").read_text().splitlines()
    minors = [int(line.split(".")[1]) for line in lines if not line.startswith("#")]
    assert minors == list(range(minors[0], minors[-1] - 1, -1))
    assert f"torch>=2.{minors[-1]}" in project["dependencies"]


def test_a_private_copy_and_the_hosts_own_version_do_not_mix(tmp_path):
    def compile_to(name, code, *options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        compiler = os.environ.get("CXX", "g++")
        run(compiler, "-xc++", "-", "-xnone", "-o", tmp_path / name, *options, input=code)

    shared = ["-shared", "-fPIC"]
    for owner, version in (("ours", 1), ("theirs", 2)):
        code = f"int version() {{ return {version}; }}"
        compile_to(f"{owner}/libsome.so", code, *shared, "-Wl,-soname,libsome.so")
    user = "int version(); int our_version() { return version(); }"
    ours = [tmp_path / "ours/libsome.so", f"-Wl,-rpath,$ORIGIN:{tmp_path}/ours,-soname,libuser.so"]
    for place in ("built", "lib"):
        compile_to(f"{place}/libuser.so", user, *shared, *ours)

    def versions_seen():
        host = "int version(), our_version(); int main() { return 10 * version() + our_version(); }"
        libraries = [tmp_path / "theirs/libsome.so", tmp_path / "lib/libuser.so"]
        paths = f"-Wl,--allow-shlib-undefined,-rpath,{tmp_path}/theirs:{tmp_path}/lib"
        compile_to("host", host, *libraries, paths)
        return subprocess.run([tmp_path / "host"], check=False).returncode

    assert versions_seen() == 22
    script = f"""
        include({ROOT}/cmake/PrivateCopies.cmake)
        load_cache({ROOT}/build READ_WITH_PREFIX "" CMAKE_NM CMAKE_OBJDUMP)
        set(NM ${{CMAKE_NM}})
        set(PATCHELF patchelf)
        make_private_copies({tmp_path}/built/libuser.so ^libsome {tmp_path}/lib)
    """
    run_cmake(tmp_path, script)
    (tmp_path / "ours/libsome.so").unlink()
    assert versions_seen() == 21


def environment(directory, has_torch=True):
    venv.create(directory, symlinks=True)
    if has_torch:
        torch = next(directory.glob("lib/python3.*/site-packages")) / "torch"
        torch.mkdir()
        (torch / "__init__.py").touch()
    return directory / "bin"


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        ({"own", "active", "project/.venv", "named"}, "named"),
        ({"own", "active", "project/.venv"}, "own"),
        ({"active", "project/.venv"}, "active"),
        ({"project/.venv"}, "project/.venv"),
        (set(), None),
    ],
)
def test_an_isolated_build_finds_the_python_that_it_is_for(present, chosen, tmp_path):
    names = ("own", "active", "project/.venv", "named")
    bins = {name: environment(tmp_path / name, has_torch=name in present) for name in names}
    (tmp_path / "project/below").mkdir()
    settings = {
        "PATH": f"{bins['own']}:{bins['active']}:{os.environ['PATH']}",
        "PWD": str(tmp_path / "project/below"),
        "TORCHCAIRN_TORCH_PYTHON": str(bins["named"] / "python3") if "named" in present else "",
    }
    script = f"""
        include({ROOT}/cmake/Python.cmake)
        set(SKBUILD ON)
        set(Python_EXECUTABLE {bins["own"]}/python3)
        choose_python(python)
        message(${{python}})
    """
    python = run_cmake(tmp_path, script, env=settings)
    expected = bins[chosen] if chosen else Path(sys.executable).parent
    assert python == f"{expected}/python3"
