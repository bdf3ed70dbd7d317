"""Builds the bundle from which run.py tests a machine that has only Python and torch."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "build" / "gpu-bundle"
# With the checkout, which travels to the same machine.
LARGEST = 64 * 2**20
TEST_LIBRARIES = ("pytest", "numpy", "safetensors")


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)


def compile_simulated_device(torch: Path) -> None:
    """For a rehearsal on a machine without a GPU."""
    sources = sorted((ROOT / "tests" / "cpp" / "device").glob("*.cc"))
    objects = [BUNDLE.with_name(f"simulated_{it.stem}.o") for it in sources]
    for source, compiled in zip(sources, objects, strict=True):
        run(
            *("ccache", os.environ["CXX"], "-std=c++20", "-fPIC", "-DUSE_DISTRIBUTED"),
            *(f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"),
            *("-c", source, "-o", compiled),
        )
    run(
        *(os.environ["CXX"], "-shared", "-s", "-static-libgcc"),
        *objects,
        *(f"-L{torch}/lib", "-ltorch_cpu", "-lc10", "-o", BUNDLE / "libsimulated_device.so"),
    )


def add_test_libraries(python: str, work: Path) -> None:
    kept = work / f"{'-'.join(TEST_LIBRARIES)}-{python}"
    if not kept.exists():
        arriving = kept.with_name("arriving")
        shutil.rmtree(arriving, ignore_errors=True)
        run(
            *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
            *(f"--python-version={python}", f"--dest={arriving}", *TEST_LIBRARIES),
        )
        arriving.rename(kept)
    shutil.copytree(kept, BUNDLE, dirs_exist_ok=True)


def size_of_checkout() -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return sum((ROOT / it).stat().st_size for it in names if (ROOT / it).is_file())


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu-bundle", description=__doc__)
    parser.add_argument("--torch", default="2.11.0")
    parser.add_argument("--python", default="3.12")
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    shutil.rmtree(BUNDLE, ignore_errors=True)
    BUNDLE.mkdir(parents=True)
    release = ROOT / "tools" / "wheel" / "build_release.py"
    run(
        *(sys.executable, release, "--work", arguments.work, "--out", BUNDLE),
        *("--main-only", "--incremental", arguments.torch),
    )
    add_test_libraries(arguments.python, arguments.work)
    compile_simulated_device(arguments.work / f"torch-{arguments.torch}" / "torch")
    size = sum(it.stat().st_size for it in BUNDLE.iterdir())
    total = size + size_of_checkout()
    print(f"{BUNDLE}: {size / 2**20:.1f} MiB, and {total / 2**20:.1f} MiB with the checkout")
    if total > LARGEST:
        sys.exit(f"that is more than {LARGEST // 2**20} MiB")


if __name__ == "__main__":
    main()
