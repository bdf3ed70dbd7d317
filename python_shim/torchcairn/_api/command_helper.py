"""What the torchcairn command runs for the formats that need Python. See plugin/cli/python.h."""

import argparse
import dataclasses
import json
import logging
import sys

from torchcairn._api import converting, loading
from torchcairn._native.errors import CheckpointError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(dest="command", required=True)
    convert, verify = commands.add_parser("convert"), commands.add_parser("verify")
    for command in (convert, verify):
        command.add_argument("source")
        command.add_argument("--memory-budget", type=int)
        command.add_argument("--threads", type=int)
    convert.add_argument("destination")
    convert.add_argument("--to")
    convert.add_argument("--select", action="append")
    convert.add_argument("--dtype")
    convert.add_argument("--shard-size", type=int)
    return parser


def _run() -> int:
    options = vars(_parser().parse_args())
    try:
        if options.pop("command") == "convert":
            logging.getLogger("torchcairn").setLevel(logging.ERROR)  # The report says it all.
            print(json.dumps(dataclasses.asdict(converting.convert(**options))))
        else:
            loading.verify(options.pop("source"), **options)
    except CheckpointError as error:
        print(f"torchcairn.{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run())
