"""The C++ examples, built as an outside project against the installed package."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

import torchcairn as tc
from abilities import HAS_TORCHSCRIPT
from cpp_peer import run_program
from helpers import ROOT, assert_same, flip_data_bit, small_model
from served_models import answer_at, compile_package, is_damaged, model_at, write_steps

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES C CXX)
add_link_options(LINKER:--as-needed)
add_subdirectory("{examples}" examples)
find_package(torchcairn {version} REQUIRED)
add_executable(calls_nothing calls_nothing.cc)
target_link_libraries(calls_nothing PRIVATE torchcairn::torchcairn ${{CMAKE_DL_LIBS}})
"""

CALLS_NOTHING = """
#include <dlfcn.h>
int main() { return dlopen("libtorchcairn.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr; }
"""


# CMake reads such files too, so the test needs no pkg-config. It only lacks pcfiledir.
BY_PKG_CONFIG = """
file(GLOB package "{prefix}/lib/pkgconfig/torchcairn.pc" "{prefix}/lib/pkgconfig/*{minor}.pc")
file(READ ${{package}} text)
file(WRITE "{program}.pc" "pcfiledir={prefix}/lib/pkgconfig\\n${{text}}")
cmake_pkg_config(EXTRACT "{program}.pc" REQUIRED)
set(flags "${{CMAKE_PKG_CONFIG_CFLAGS}} ${{CMAKE_PKG_CONFIG_LIBS}}")
separate_arguments(flags UNIX_COMMAND "${{flags}}")
execute_process(COMMAND c++ "{source}" -o "{program}" ${{flags}} COMMAND_ERROR_IS_FATAL ANY)
"""

SAVES_A_NUMBER = """
#include <torchcairn/torchcairn.h>
int main(int, char** argv) { torchcairn::save(argv[1], {{"answer", 42}}); }
"""


def test_a_program_builds_by_the_pkg_config_file(tmp_path, path):
    source, program = tmp_path / "program.cc", tmp_path / "program"
    source.write_text(SAVES_A_NUMBER)
    prefix, minor = Path(tc.__file__).parent, ".".join(torch.__version__.split(".")[:2])
    script = BY_PKG_CONFIG.format(prefix=prefix, minor=minor, source=source, program=program)
    (tmp_path / "build.cmake").write_text(script)
    run_program("cmake", "-P", tmp_path / "build.cmake")
    run_program(program, path)
    assert tc.load(path) == {"answer": 42}


def build_outside_project(directory):
    project = PROJECT.format(examples=ROOT / "examples", version=tc.__version__)
    (directory / "CMakeLists.txt").write_text(project)
    (directory / "calls_nothing.cc").write_text(CALLS_NOTHING)
    options = [
        f"-DCMAKE_PREFIX_PATH={Path(tc.__file__).parent}",
        "-DCMAKE_CXX_SCAN_FOR_MODULES=OFF",
    ]
    if shutil.which("ccache"):
        options.append("-DCMAKE_CXX_COMPILER_LAUNCHER=ccache")
    run_program("cmake", "-S", directory, "-B", directory / "build", "-G", "Ninja", *options)
    # With absolute paths, the compiler's cache serves any build directory.
    run_program("cmake", "--build", directory / "build", env={**os.environ, "CCACHE_BASEDIR": ""})
    return directory / "build"


def check_the_trainer_resumes(trainer, directory):
    unbroken = run_program(trainer, directory / "unbroken", 5).stdout
    lives = [run_program(trainer, directory / "resumed", epochs).stdout for epochs in (2, 5, 5)]

    assert [life.count("\n") for life in lives] == [2, 3, 0]
    assert "".join(lives) == unbroken
    assert tc.load_inference(directory / "resumed")["2.weight"].shape == (1, 32)


def check_a_killed_trainer_ends_alike(trainer, directory):
    run_program(trainer, directory / "whole", 10)
    for last in (13, 40, 66):
        command = [trainer, directory / "killed", "10"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if int(line.split()[1]) >= last)
            process.kill()
    assert 60 < int(run_program(trainer, directory / "killed", 10).stdout.split()[1]) < 400
    assert tc.inspect(directory / "killed").step == 400
    assert tc.diff(directory / "whole", directory / "killed").equal


def check_an_actor_critic_survives_ten_kills(program, directory):
    trunk, linear = torch.nn.Linear(2, 16), torch.nn.Linear
    heads = {"actor": linear(16, 2), "critic": linear(16, 1)}
    agent = torch.nn.ModuleDict(
        {name: torch.nn.Sequential(trunk, torch.nn.Tanh(), head) for name, head in heads.items()}
    )
    start = directory / "start.pt"
    torch.save({"model": agent.state_dict(), "epoch": 7}, start)
    assert "libpython" not in run_program("ldd", program).stdout
    run_program(program, directory / "first", start, 1)
    assert_same(dict(tc.load(directory / "first")["target"]), dict(agent.state_dict()))

    run_program(program, directory / "agent", start, 400)
    for last in range(17, 340, 34):
        command = [program, directory / "agent-killed", start, "400"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if int(line.split()[1]) >= last)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert int(run_program(program, directory / "agent-killed", start, 400).stdout.split()[1]) > 300
    assert tc.inspect(directory / "agent-killed").step == 400
    assert tc.diff(directory / "agent", directory / "agent-killed").equal


def check_weights_are_swapped(swap_weights, directory):
    torch.jit.save(torch.jit.script(small_model(0)), directory / "model.pt")
    models = [small_model(seed).eval() for seed in (1, 2, 3)]
    checkpoints = [directory / f"step-{i}" for i in range(3)]
    for checkpoint, model in zip(checkpoints, models, strict=True):
        tc.save(checkpoint, {"model": model, "epoch": 1})
    flip_data_bit(checkpoints[2])

    result = run_program(swap_weights, directory / "model.pt", 4, *checkpoints)

    expected = [models[i](torch.ones(1, 4)).sum().item() for i in (0, 1, 1)]
    assert list(map(float, result.stdout.split())) == pytest.approx(expected, rel=1e-6)
    assert "CorruptionError" in result.stderr


def check_servers_follow_a_trainer(server, directory):
    forms = [[], [compile_package(directory / "served.pt2")]]
    if HAS_TORCHSCRIPT:
        torch.jit.save(torch.jit.script(model_at(1000)), directory / "served.pt")
        forms.append([directory / "served.pt"])
    run = directory / "served"
    write_steps(run, [0])
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    alone = {**os.environ, "OMP_NUM_THREADS": "1"}
    servers = [
        subprocess.Popen(["nice", server, run, "200", *form], env=alone, **output) for form in forms
    ]
    try:
        for process in servers:
            assert process.stdout.readline().split()[0] == "0"
        write_steps(run, range(1, 201), lambda step: time.sleep(0.1 if is_damaged(step) else 0.01))
        results = [process.communicate(timeout=120) for process in servers]
    finally:
        for process in servers:
            process.kill()

    for process, (answers, warnings) in zip(servers, results, strict=True):
        assert process.returncode == 0, warnings
        given = {(int(line.split()[0]), float(line.split()[1])) for line in answers.splitlines()}
        steps = {step for step, _ in given}
        assert given == {(step, answer_at(step)) for step in steps}
        assert len(steps) > 5
        assert not any(map(is_damaged, steps))
        assert "fails its checksum" in warnings
        assert len(set(warnings.splitlines())) == len(warnings.splitlines())


def test_the_examples_build_and_run(tmp_path):
    """One test, so that parallel workers do not each build the project."""
    build = build_outside_project(tmp_path)

    run_program(build / "calls_nothing")
    check_the_trainer_resumes(build / "examples" / "trainer", tmp_path)
    check_a_killed_trainer_ends_alike(build / "examples" / "resuming_trainer", tmp_path)
    check_an_actor_critic_survives_ten_kills(build / "examples" / "actor_critic", tmp_path)
    check_servers_follow_a_trainer(build / "examples" / "server", tmp_path)
    if HAS_TORCHSCRIPT:
        check_weights_are_swapped(build / "examples" / "swap_weights", tmp_path)
