"""Installs packages from conda-forge into a directory, without root and without a conda tool."""

import argparse
import asyncio
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import rattler


async def install(specs: Sequence[str], prefix: Path, cache: Path) -> None:
    records = await rattler.solve(
        [os.environ.get("TORCHCAIRN_CONDA_CHANNEL") or "conda-forge"],
        [rattler.MatchSpec(spec, strict=False) for spec in specs],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
    # A package's licence stays behind in the cache. Whoever ships its code needs that too.
    for record in records:
        name = record.name.normalized
        licences = cache / f"{name}-{record.version}-{record.build}" / "info" / "licenses"
        if licences.is_dir():
            shutil.copytree(licences, prefix / "share" / "licenses" / name, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("specs", nargs="+", help="such as snappy=1.2.2")
    arguments = parser.parse_args()
    asyncio.run(install(arguments.specs, arguments.prefix.resolve(), arguments.cache.resolve()))


if __name__ == "__main__":
    main()
