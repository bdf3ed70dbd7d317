"""What the torchcairn command runs to write a torch.save file. See plugin/cli/python.h."""

import argparse
import dataclasses
import json
import logging
import re
import sys

from torchcairn._api import converting
from torchcairn._api.library_exports import convert_for_library
from torchcairn._formats.opening import open_source
from torchcairn._native.errors import CheckpointError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("path")
    parser.add_argument("--memory-budget", type=int)
    parser.add_argument("--threads", type=int)
    for repeated in ("--source", "--wanted", "--select", "--exclude", "--rename"):
        parser.add_argument(repeated, action="append")
    parser.add_argument("--weight", action="append", type=float)
    parser.add_argument("--dtype")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--average", action="store_true")
    parser.add_argument("--for-library", action="store_true")
    return parser


def _convert(given: argparse.Namespace) -> converting.ConvertReport:
    logging.getLogger("torchcairn").addFilter(_is_not_in_the_report)
    if given.for_library:
        return convert_for_library(given.source[0], given.path)
    return converting.write(
        [open_source(path, wanted=given.wanted, ranks=given.ranks) for path in given.source],
        given.path,
        "torch",
        {**vars(given), "rename": dict(rule.split("=", 1) for rule in given.rename or ())},
        weights=(given.weight or []) if given.average else None,
        has_patterns=True,
    )


def _is_not_in_the_report(record: logging.LogRecord) -> bool:
    return not re.search("' (lacks|holds more than its state:) ", record.getMessage())


def _run() -> int:
    try:
        print(json.dumps(dataclasses.asdict(_convert(_parser().parse_args()))))
    except CheckpointError as error:
        print(f"torchcairn.{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run())
