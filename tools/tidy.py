"""Runs clang-tidy on the files that it has not yet passed in their present state.

A file that includes LibTorch takes up to a minute, so it is checked only if it changed in the last
commit or since. --all checks those too.
"""

import argparse
import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout


def included_files(build: Path) -> dict[Path, list[Path]]:
    """For each of the project's source files, all that its last compilation read."""
    compiled = {
        Path(entry["file"]) for entry in json.loads((build / "compile_commands.json").read_text())
    }
    found = {}
    for block in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        files = [Path(os.path.normpath(build / line.strip())) for line in block.splitlines()[1:]]
        if files and files[0] in compiled and not files[0].is_relative_to(build):
            found[files[0]] = files
    if not found:
        sys.exit(f"{build} holds no compiled file. Run ./dev build first.")
    return found


@functools.cache
def tidy_version() -> str:
    return output_of("clang-tidy", "--version")


def fingerprint(files: list[Path]) -> str:
    digest = hashlib.sha256(tidy_version().encode())
    for file in [ROOT / ".clang-tidy", *files]:
        if file.is_relative_to(ROOT):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("passed", type=Path, help="where to remember what has passed")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", nargs="+", type=Path, default=[ROOT], help="files or folders")
    arguments = parser.parse_args()
    arguments.passed.mkdir(parents=True, exist_ok=True)

    names = output_of("git", "diff", "--name-only", "HEAD~1")
    names += output_of("git", "ls-files", "--others", "--exclude-standard")
    changed = {ROOT / name for name in names.splitlines()}
    due = {}
    for source, files in included_files(arguments.build.resolve()).items():
        uses_torch = any("ATen" in file.parts for file in files)
        stamp = arguments.passed / fingerprint([source] if uses_torch else files)
        wanted = any(source.is_relative_to(place.resolve()) for place in arguments.only)
        if wanted and not stamp.exists() and (arguments.all or not uses_torch or source in changed):
            due[source] = stamp

    # clang-tidy does not find what the compiler finds by itself.
    compiler = os.environ.get("CXX", "g++")
    runtime = Path(output_of(compiler, "-print-libgcc-file-name").strip()).parent
    sysroot = output_of(compiler, "-print-sysroot").strip() or "/"
    libraries = Path(sys.prefix, "include")
    paths = [f"--gcc-install-dir={runtime}", f"--sysroot={sysroot}", f"-idirafter{libraries}"]
    flags = [f"--extra-arg={path}" for path in paths]

    def check(source: Path) -> bool:
        command = ["clang-tidy", "--quiet", "-p", arguments.build, "--extra-arg=-w", *flags, source]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            due[source].touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, due))
    print(f"clang-tidy: checked {len(passed)} files, {passed.count(False)} with findings")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
