"""Runs the torchcairn command as a process."""

import json
import os
import subprocess
from pathlib import Path

import torchcairn as tc

PROGRAM = Path(tc.__file__).parent / "bin" / "torchcairn"

DIFFERENT, USAGE, NOT_FOUND, DAMAGED, UNSUPPORTED, FAILED = range(1, 7)


def run(*arguments, code=0, variables=None, **options):
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | (variables or {}),
        timeout=600,
        check=False,
        **options,
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result


def lines(*arguments, **options):
    """The output's lines, with single spaces between their cells."""
    return [" ".join(line.split()) for line in run(*arguments, **options).stdout.splitlines()]


def report(*arguments, **options):
    """The output with --json, which must be strict JSON in ASCII."""

    def refuse(constant):
        raise AssertionError(constant)

    text = run(*arguments, "--json", **options).stdout
    assert text.isascii()
    return json.loads(text, parse_constant=refuse)
