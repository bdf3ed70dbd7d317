"""What a wheel puts on PATH. It starts the program in the package, without importing torch."""

import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path


def main() -> None:
    package = importlib.util.find_spec("torchcairn")
    if package is None or package.origin is None:
        sys.exit(f"torchcairn: the package is not installed for {sys.executable}")
    program = Path(package.origin).with_name("bin") / "torchcairn"
    os.environ.setdefault("TORCHCAIRN_PYTHON", sys.executable)
    companion = Path(package.origin).with_name("_native") / "companion.py"
    runpy.run_path(os.fspath(companion))["point_to_remote_driver"]()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ignored by Python, and exec keeps that.
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
