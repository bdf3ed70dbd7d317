"""python -m torchcairn: the part of the torchcairn command that needs Python."""

import argparse
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

import torchcairn


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torchcairn",
        description="Converts and verifies checkpoints of any format, torch.save files included.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    convert = commands.add_parser("convert", help="write a checkpoint in another format")
    verify = commands.add_parser("verify", help="read and check every byte")
    for command in (convert, verify):
        command.add_argument("source")
        command.add_argument("--memory-budget", type=int, metavar="BYTES")
        command.add_argument("--threads", type=int, metavar="N")
    convert.add_argument("destination")
    convert.add_argument(
        "--to", default="torchcairn", choices=["torchcairn", "safetensors", "torch", "tf"]
    )
    convert.add_argument("--select", action="append", metavar="KEY", help="keep only these keys")
    convert.add_argument("--dtype", help="cast floating-point tensors, as to bfloat16")
    convert.add_argument("--shard-size", type=int, metavar="BYTES")
    convert.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def _convert(options: dict[str, object], *, as_json: bool) -> None:
    report = torchcairn.convert(**options)  # type: ignore[arg-type]
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
        return
    print(f"wrote {report.tensor_count} tensors, {report.tensor_bytes} bytes")
    for key, reason in report.left_out.items():
        print(f"left out {key!r}: {reason}")
    for name, twin in report.tied.items():
        print(f"stored {name!r} as {twin!r}, to which it is tied")


def _run() -> int:
    options = vars(_parser().parse_args())
    try:
        if options.pop("command") == "convert":
            _convert(options, as_json=options.pop("json"))
        else:
            torchcairn.verify(options.pop("source"), **options)
    except torchcairn.CheckpointError as error:
        print(f"torchcairn.{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


def main() -> None:
    """The wheel's script: becomes the torchcairn program, which hands pickles to this Python."""
    program = Path(__file__).parent / "bin" / "torchcairn"
    os.environ.setdefault("TORCHCAIRN_PYTHON", sys.executable)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, [program.name, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(_run())
