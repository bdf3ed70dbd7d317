"""Runs parts of the device tests from the bundle, offline, with this Python's torch."""

import argparse
import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "build" / "gpu-bundle"
PART_SECONDS = 8 * 60
PART_BYTES = 20 * 10**9
COMPILING = "compiled or package"


@dataclass
class Command:
    arguments: list[str]
    # What stands in for CUDA in a rehearsal. The simulated device has no kernels for training.
    stand_in: str = "sim"
    seconds: float = PART_SECONDS


def tests(*chosen: str) -> list[str]:
    return ["-m", "pytest", "-vv", "-rs", "--tb=short", "-p", "no:cacheprovider", *chosen]


def file(name: str) -> str:
    return f"tests/device/test_{name}.py"


PARTS = {
    # Each has a limit of its own, so that one which hangs does not cost the others.
    "first": [
        Command(["examples/demo.py", "--device={device}"], "cpu", 90),
        Command(tests(file("training") + "::test_a_wrapped_model[fsdp2-1]"), "cpu", 90),
        Command(["bench/accelerator.py", "--device={device}"], "cpu"),
    ],
    "streams": [
        Command(
            tests(
                "tests/device", *(f"--ignore={file(it)}" for it in ("faults", "driver", "training"))
            )
        )
    ],
    "faults": [Command(tests(file("faults")))],
    "training": [Command(tests(file("training"), "-k", f"not ({COMPILING})"), "cpu")],
    "driver": [Command(tests(file("driver"), "-k", f"not ({COMPILING})"), "cpu")],
    "compilers": [Command(tests(file("training"), file("driver"), "-k", COMPILING), "cpu")],
}


class Part:
    def __init__(self, name: str, log: TextIO, packages: Path, *, rehearse: bool) -> None:
        self.name, self.log, self.packages, self.rehearse = name, log, packages, rehearse

    def say(self, line: str) -> None:
        for stream in (sys.stdout, self.log):
            print(line, end="", file=stream, flush=True)

    def run(self) -> bool:
        start, written_before = time.monotonic(), bytes_written()
        passed = True
        for command in PARTS[self.name]:
            left = start + PART_SECONDS - time.monotonic()
            with tempfile.TemporaryDirectory() as scratch:
                passed &= self.run_command(command, min(command.seconds, left), scratch)
        written = bytes_written() - written_before
        passed &= written <= PART_BYTES
        self.say(
            f"== {self.name}: {'passed' if passed else 'FAILED'} in "
            f"{time.monotonic() - start:.0f} s, and wrote {written / 1e9:.1f} GB "
            f"of at most {PART_BYTES / 1e9:.0f}\n"
        )
        return passed

    def run_command(self, command: Command, seconds: float, scratch: str) -> bool:
        device = command.stand_in if self.rehearse else "cuda"
        arguments = [it.format(device=device) for it in command.arguments]
        paths = [str(self.packages), os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TMPDIR": scratch,
            "TORCHCAIRN_TEST_DEVICE": device,
            "TORCHCAIRN_SIMULATED_DEVICE": str(BUNDLE / "libsimulated_device.so"),
        }
        self.say(f"== {self.name}: python {' '.join(arguments)}\n")
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            deadline = threading.Timer(seconds, end_with_children, [process.pid])
            deadline.start()
            try:
                for line in process.stdout or ():
                    self.say(line)
                status = process.wait()
                if deadline.finished.is_set():
                    self.say(f"\n== {self.name}: stopped after {seconds:.0f} s\n")
            finally:
                deadline.cancel()
                end_with_children(process.pid)
        return status == 0


def end_with_children(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def has_gpu() -> bool:
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", question], check=False).returncode == 0


def bytes_written() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * 512


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev test-gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: first)")
    parser.add_argument("--log", type=Path, metavar="FOLDER", help="gets a file for each part")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: on the simulated device and the CPU"
    )
    arguments = parser.parse_args()
    if unknown := [it for it in arguments.parts if it not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}")
    if not any(BUNDLE.glob("torchcairn*.whl")):
        sys.exit(
            f"there is no bundle in {BUNDLE}. Make it with ./dev gpu-bundle, and copy it there"
        )
    if not arguments.rehearse and not has_gpu():
        sys.exit(f"the torch of {sys.executable} finds no GPU. To go without one, pass --rehearse")
    if arguments.log and arguments.log.is_file():
        parser.error(f"--log takes a folder, and {arguments.log} is a file")
    with tempfile.TemporaryDirectory() as packages:
        for wheel in BUNDLE.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        logs = arguments.log or Path(packages)
        logs.mkdir(parents=True, exist_ok=True)
        passed = True
        for name in arguments.parts or ["first"]:
            with (logs / f"{name}.log").open("w") as log:
                passed &= Part(name, log, Path(packages), rehearse=arguments.rehearse).run()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
