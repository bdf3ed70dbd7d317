"""Builds the bundle from which run.py tests a machine that has only Python and torch."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "build" / "gpu-bundle"
LARGEST = 64 * 2**20


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)


def compile_simulated_device(torch: Path) -> None:
    """For a rehearsal on a machine without a GPU."""
    run(
        *(os.environ["CXX"], "-std=c++20", "-shared", "-fPIC", "-s", "-static-libgcc"),
        *(f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include", "-DUSE_DISTRIBUTED"),
        *sorted((ROOT / "tests" / "cpp" / "device").glob("*.cc")),
        *(f"-L{torch}/lib", "-ltorch_cpu", "-lc10", "-o", BUNDLE / "libsimulated_device.so"),
    )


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
        sys.executable,
        release,
        "--work",
        arguments.work,
        "--out",
        BUNDLE,
        "--main-only",
        arguments.torch,
    )
    run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
        *(
            f"--python-version={arguments.python}",
            f"--dest={BUNDLE}",
            "pytest",
            "numpy",
            "safetensors",
        ),
    )
    compile_simulated_device(arguments.work / f"torch-{arguments.torch}" / "torch")
    size = sum(it.stat().st_size for it in BUNDLE.iterdir())
    print(f"{BUNDLE}: {size / 2**20:.1f} MiB")
    if size > LARGEST:
        sys.exit(f"the bundle is larger than {LARGEST} bytes")


if __name__ == "__main__":
    main()
