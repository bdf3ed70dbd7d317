"""Builds what a release publishes: the wheel, its companion for remote stores, and the sources."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TAG = f"manylinux_2_28_{platform.machine()}"
# The newest C++ runtime that the tag allows.
OLD_RUNTIME = "libstdcxx-ng=7.5.0"
TORCH_LIBRARIES = ("libtorch.so", "libtorch_cpu.so", "libc10.so")
LARGEST_WHEEL = 50_000_000


def run_python(*arguments: str | Path) -> None:
    """It has said why if it fails."""
    if status := subprocess.run([sys.executable, *arguments], check=False).returncode:
        sys.exit(status)


def listed_in(name: str) -> list[str]:
    return [line for line in (HERE / name).read_text().splitlines() if not line.startswith("#")]


def unpacked_torch(version: str, work: Path) -> Path:
    """The torch/ directory of that release, with no more than compiling and linking need."""
    directory = work / f"torch-{version}"
    if not directory.exists():
        print(f"Downloading torch {version}", flush=True)
        wanted = ["torch/include/*", "torch/version.py", "*.dist-info/*"]
        wanted += [f"torch/lib/{name}" for name in TORCH_LIBRARIES]
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            run_python(
                "-m", "pip", "download", "-q", "--no-deps", "-d", scratch, f"torch=={version}"
            )
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [it for it in wheel.namelist() if any(fnmatch(it, w) for w in wanted)]
                wheel.extractall(Path(scratch, "unpacked"), names)
            Path(scratch, "unpacked").rename(directory)
    return directory / "torch"


def fetched(specs: list[str], prefix: Path) -> Path:
    run_python(ROOT / "cmake" / "fetch.py", prefix, prefix.parent / "packages", *specs)
    return prefix


def notices_for_arrow(work: Path) -> str:
    """Folders of licences, from conda-forge's packages of the same libraries."""
    names = listed_in("inside-arrow.txt")
    licences = fetched(names, work / "inside-arrow") / "share" / "licenses"
    if missing := [name for name in names if not (licences / name).is_dir()]:
        sys.exit(f"these packages came without a licence: {missing}")
    return ";".join(str(licences / name) for name in names)


def build_wheel(project: Path, build: Path, definitions: dict[str, str | Path], out: Path) -> None:
    settings = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    with tempfile.TemporaryDirectory() as scratch:
        settings += [f"-Cbuild-dir={build}", "--outdir", scratch]
        run_python("-m", "build", "--wheel", "--no-isolation", *settings, project)
        # Only LibTorch is foreign by now, so this copies nothing. It checks the tag and sets it.
        options = [f"--exclude={name}" for name in TORCH_LIBRARIES]
        options += [f"--plat={TAG}", "--only-plat", f"--wheel-dir={out}"]
        run_python("-m", "auditwheel", "repair", *options, *Path(scratch).glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("torch", nargs="*", default=listed_in("torch-versions.txt"))
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="older builds there go")
    parser.add_argument("--main-only", action="store_true", help="no remote stores, no sources")
    parser.add_argument("--incremental", action="store_true", help="go on from the last build")
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work, out = arguments.work.resolve(), arguments.out.resolve()
    work.mkdir(parents=True, exist_ok=True)
    for older in [*out.glob("torchcairn*.whl"), *out.glob("torchcairn*.tar.gz")]:
        older.unlink()

    torches = [str(unpacked_torch(version, work)) for version in arguments.torch]
    definitions: dict[str, str | Path] = {
        "TORCHCAIRN_LIBTORCHES": ";".join(torches),
        "TORCHCAIRN_FETCH": "ON",
        "CMAKE_PROJECT_INCLUDE": HERE / "manylinux.cmake",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "OLD_RUNTIME": fetched([OLD_RUNTIME], work / "old-runtime"),
    }
    build = ROOT / "build" / "wheel"
    if not arguments.incremental:
        shutil.rmtree(build, ignore_errors=True)
    build_wheel(ROOT, build / "main", definitions | {"TORCHCAIRN_REMOTE": "OFF"}, out)
    if not arguments.main_only:
        for_remote = definitions | {"TORCHCAIRN_ARROW_NOTICES": notices_for_arrow(work)}
        build_wheel(HERE / "remote", build / "remote", for_remote, out)
        run_python("-m", "build", "--sdist", "--no-isolation", "--outdir", out, ROOT)

    for file in sorted(out.glob("torchcairn*")):
        print(f"{file}: {file.stat().st_size / 1e6:.1f} MB")
        if file.stat().st_size > LARGEST_WHEEL:
            sys.exit(f"{file.name} is larger than {LARGEST_WHEEL} bytes")


if __name__ == "__main__":
    main()
