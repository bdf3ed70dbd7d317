"""What the torchcairn command runs for the formats that need Python. See plugin/cli/python.h."""

import argparse
import dataclasses
import json
import logging
import re
import sys

from torchcairn._api import converting, loading
from torchcairn._formats.opening import open_source
from torchcairn._native.errors import CheckpointError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(dest="command", required=True)
    convert, verify = commands.add_parser("convert"), commands.add_parser("verify")
    for command in (convert, verify):
        command.add_argument("path")
        command.add_argument("--memory-budget", type=int)
        command.add_argument("--threads", type=int)
    for repeated in ("--source", "--wanted", "--select", "--exclude", "--rename"):
        convert.add_argument(repeated, action="append")
    convert.add_argument("--weight", action="append", type=float)
    convert.add_argument("--to")
    convert.add_argument("--dtype")
    convert.add_argument("--shard-size", type=int)
    convert.add_argument("--average", action="store_true")
    convert.add_argument("--for-inference", action="store_true")
    return parser


def _convert(given: argparse.Namespace) -> converting.ConvertReport:
    logging.getLogger("torchcairn").addFilter(_is_not_in_the_report)
    return converting.write(
        [open_source(path, wanted=given.wanted) for path in given.source],
        given.path,
        given.to,
        {**vars(given), "rename": dict(rule.split("=", 1) for rule in given.rename or ())},
        weights=(given.weight or []) if given.average else None,
        for_inference=given.for_inference,
        has_patterns=True,
    )


def _is_not_in_the_report(record: logging.LogRecord) -> bool:
    return not re.search("' (lacks|holds what cannot be read:) ", record.getMessage())


def _run() -> int:
    given = _parser().parse_args()
    try:
        if given.command == "convert":
            print(json.dumps(dataclasses.asdict(_convert(given))))
        else:
            loading.verify(given.path, memory_budget=given.memory_budget, threads=given.threads)
    except CheckpointError as error:
        print(f"torchcairn.{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run())
