"""What `conda env create` does, for a machine that has no conda tool."""

import argparse
import subprocess
import sys
from pathlib import Path

import yaml

FETCH = Path(__file__).parents[1] / "cmake" / "fetch.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("cache", type=Path)
    arguments = parser.parse_args()

    entries = yaml.safe_load(arguments.file.read_text())["dependencies"]
    specs = [entry for entry in entries if isinstance(entry, str)]
    from_pip = [name for entry in entries if isinstance(entry, dict) for name in entry["pip"]]
    subprocess.run([sys.executable, FETCH, arguments.prefix, arguments.cache, *specs], check=True)
    # -I, or pip would count what this script runs with as installed there.
    python = arguments.prefix / "bin" / "python"
    subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", *from_pip], check=True)


if __name__ == "__main__":
    main()
