"""Measures the peak memory of the calls and commands that operate on a checkpoint without a model.

Each runs in a process of its own, and the figure is that process's whole peak resident set.
It needs twice the checkpoint's size on disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# One tensor is a fifth of the checkpoint, so none can be held whole.
MAKE = """
row = torch.randn(2**18)
rows = int(float(sys.argv[3]) * 1e9) // row.nbytes
weights = {"embedding": row.expand(rows // 5, -1)}
weights |= {f"layers.{i}": (row + i).expand(rows // 50, -1) for i in range(40)}
tc.save(source, {"model": weights})
"""
CALLS = {
    "import": "pass",
    "open, and read 10 rows": "c = tc.open(source); c[next(iter(c))][100:110]",
    "load, select by function": "tc.load(source, select=lambda key: key.endswith('s.7'))",
    "convert, rename by function": "tc.convert(source, out, rename=lambda key: key.upper())",
    "export as bfloat16": "tc.export(source, out, dtype=torch.bfloat16)",
    "average of three": "tc.average([source] * 3, out, weights=[1, 2, 3])",
    "diff": "assert tc.diff(source, source).equal",
}
COMMANDS = {
    "show --stats": "show --stats {source}",
    "average, the command": "average {source} {source} {out}",
}


def python(code: str, *arguments: object) -> list[str]:
    lead = "import sys, torch, torchcairn as tc\nsource, out = sys.argv[1:3]\n"
    return [sys.executable, "-c", lead + code, *map(str, arguments)]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def measure(label: str, command: list[str]) -> None:
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{label} failed")
    seconds = time.monotonic() - start
    print(f"{label:44}{usage.ru_maxrss * 1024 / 1e6:6.0f} MB{seconds:6.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--formats", nargs="+", default=["torchcairn", "safetensors", "torch"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        subprocess.run(python(MAKE, source, out, options.gigabytes), check=True)
        for name in options.formats:
            if name != "torchcairn":
                measure(
                    f"convert to {name}", python(f"tc.convert(source, out, {name!r})", source, out)
                )
                remove(source)
                out.rename(source)
            lines = {label: python(code, source, out) for label, code in CALLS.items()}
            for label, line in COMMANDS.items():
                lines[label] = ["torchcairn", *line.format(source=source, out=out).split()]
            for label, command in lines.items():
                measure(f"{name}: {label}", command)
                remove(out)


if __name__ == "__main__":
    main()
