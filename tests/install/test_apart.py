"""A C++ program against a wheel that is not beside torch, as after `pip install --user`."""

import shutil
from pathlib import Path

import torch

import torchcairn as tc
from cpp_peer import run_program

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(apart LANGUAGES C CXX)
add_link_options(LINKER:--as-needed)
find_package(torchcairn REQUIRED)
add_executable(program program.cc)
target_link_libraries(program PRIVATE torchcairn::torchcairn)
"""

PROGRAM = """
#include <torchcairn/torchcairn.h>
int main(int, char** arguments) {
  int epoch = 3;
  torchcairn::save(arguments[1], {{"epoch", &epoch}});
}
"""


def test_a_program_that_calls_nothing_of_libtorch_starts(tmp_path):
    package = shutil.copytree(Path(tc.__file__).parent, tmp_path / "torchcairn")
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "program.cc").write_text(PROGRAM)
    prefixes = f"-DCMAKE_PREFIX_PATH={package};{Path(torch.__file__).parent}"
    run_program("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja", prefixes)
    run_program("cmake", "--build", tmp_path / "build")
    run_program(tmp_path / "build" / "program", tmp_path / "saved")
    assert tc.load(tmp_path / "saved") == {"epoch": 3}
