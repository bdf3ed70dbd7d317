"""The public names of the package, the ops and the command, one fact to a line.

`python public_names.py` prints them. A release adds its new lines to tests/data/public_names.txt.
"""

import dataclasses
import inspect
import re
import typing

import torch

import torchcairn as tc
from command import run

MADE_BY_USERS = (
    *("BatchSampler", "Checkpoint", "Follower", "Gradients", "Manager"),
    *("PerRank", "RNG", "Series", "Sharded", "Value"),
)


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                yield from (f"{name}({option}=)" for option in typing.get_type_hints(options))
            continue
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}{parameter.name}{default})"


def package_names():
    for name in (*tc.__all__, "open"):
        thing = getattr(tc, name)
        yield name
        if inspect.isfunction(thing):
            yield from parameters(name, thing)
        elif isinstance(thing, type) and issubclass(thing, Exception):
            bases = [base.__name__ for base in thing.__mro__[1:-3]]
            yield from (f"{name} is a {base}" for base in bases if not base.startswith("_"))
        elif isinstance(thing, type):
            if dataclasses.is_dataclass(thing):
                yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
            if name in MADE_BY_USERS:
                yield from parameters(name, thing)
            for member, value in inspect.getmembers(thing):
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isfunction(value):
                        yield from parameters(f"{name}.{member}", value)


def op_names():
    """A line for each argument, so that later ones may be added."""
    for schema in torch._C._jit_get_all_schemas() + torch._C._jit_get_custom_class_schemas():
        owners = [schema.name] + [str(each.type) for each in schema.arguments[:1]]
        owner = next((each for each in owners if re.search("torchcairn(::[a-z]|.[A-Z])", each)), "")
        if not owner or schema.name.startswith(("torchcairn::_", "__getstate__")):
            continue
        name = owner if owner == schema.name else f"{owner.split('.')[-1]}::{schema.name}"
        yield f"{name} -> {', '.join(str(result.type) for result in schema.returns)}"
        for position, each in enumerate(schema.arguments):
            default = f"={each.default_value!r}" if each.has_default_value() else ""
            yield f"{name}({position}: {each.type} {each.name}{default})"


def command_names():
    listed = run("--help").stdout.partition("SUBCOMMANDS:")[2].split("\n\n")[0]
    for subcommand in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        flags = re.findall(r"--[a-z][a-z-]*", run(subcommand, "--help").stdout)
        yield from (f"torchcairn {subcommand} {flag}" for flag in flags)


def public_names():
    names = {*package_names(), *op_names(), *command_names()}
    return {name.replace("__torch__.torch.classes.torchcairn.", "").strip() for name in names}


if __name__ == "__main__":
    print("\n".join(sorted(public_names())))
