"""Measures torchcairn beside its peers. Run it on an otherwise idle machine."""

import argparse
import dataclasses
import json
import subprocess
import tempfile
from pathlib import Path

import cases
import models
from peers import all_peers
from replicas import replicas
from resharding import resharding

BUILD = Path(__file__).resolve().parents[1] / "build"
# Each with the places where it runs.
CASES = {
    "save": (cases.large_save, ("disk", "tmpfs")),
    "restore": (cases.large_restore, ("disk", "tmpfs")),
    "load": (cases.large_load, ("disk", "tmpfs")),
    "many": (cases.many, ("disk", "tmpfs")),
    "stall": (cases.stall, ("tmpfs",)),
    "replicas": (replicas, ("tmpfs",)),
    "resharding": (resharding, ("tmpfs",)),
    "memory": (cases.memory, ("disk",)),
    "scaling": (cases.scaling, ("disk",)),
    "reuse": (cases.reuse, ("disk",)),
    "experts": (models.of_experts, ("disk",)),
    "dense": (models.of_dense, ("disk",)),
    "tiny": (models.of_four_tensors, ("disk",)),
    "fsdp": (models.under_fsdp, ("disk",)),
    "runs": (models.long_runs, ("disk",)),
    "bookkeeping": (models.bookkeeping, ("disk",)),
}
# These are in C++. Each takes a directory and the number of rounds.
PROGRAMS = ("libtorch", "metadata", "coordination")


def main() -> None:
    names = [*CASES, *PROGRAMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(names)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--disk", type=Path, default=BUILD, help="a directory on the disk to measure"
    )
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--only", choices=["disk", "tmpfs"])
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER")
    parser.add_argument("--json", type=Path, help="appends each result to this file, as a line")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"there is no case {unknown.pop()!r}")
    peers = [peer for peer in all_peers() if peer.name not in arguments.without]

    for name in arguments.cases or names:
        if name in PROGRAMS:
            subprocess.run(["cmake", "--build", BUILD, "--target", f"bench_{name}"], check=True)
            with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
                program = BUILD / "bench" / f"bench_{name}"
                subprocess.run([program, folder, str(arguments.rounds)], check=True)
            continue
        case, places = CASES[name]
        for where in (where for where in places if arguments.only in (None, where)):
            with tempfile.TemporaryDirectory(dir=getattr(arguments, where)) as folder:
                for result in case(Path(folder), where, peers, arguments.rounds):
                    if arguments.json:
                        with arguments.json.open("a") as lines:
                            print(json.dumps(dataclasses.asdict(result)), file=lines)


if __name__ == "__main__":
    main()
