"""Runs the device tests and the benchmark from the bundle, offline, with this Python's torch."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "build" / "gpu-bundle"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev test-gpu", description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: test the simulated device, and time the CPU",
    )
    parser.add_argument("--gigabytes", help="of the benchmark's model: 10, or 0.5 to rehearse")
    arguments = parser.parse_args()
    if not any(BUNDLE.glob("torchcairn*.whl")):
        sys.exit(
            f"there is no bundle in {BUNDLE}. Make it with ./dev gpu-bundle, and copy it there"
        )
    with tempfile.TemporaryDirectory() as packages:
        for wheel in BUNDLE.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")])),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TORCHCAIRN_TEST_DEVICE": "sim" if arguments.rehearse else "cuda",
            "TORCHCAIRN_SIMULATED_DEVICE": str(BUNDLE / "libsimulated_device.so"),
        }
        device, size = ("cpu", "0.5") if arguments.rehearse else ("cuda", "10")
        commands = (
            ["-m", "pytest", "-rs", "-p", "no:cacheprovider", "tests/device"],
            [
                "bench/accelerator.py",
                "--device",
                device,
                "--gigabytes",
                arguments.gigabytes or size,
            ],
        )
        statuses = [
            subprocess.run([sys.executable, *it], cwd=ROOT, env=environment, check=False).returncode
            for it in commands
        ]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
