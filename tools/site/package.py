"""Makes docs/reference/python.md from python.md.in and the package's source.

In that outline, `::: name` stands for a public name with its members, and `::: name only a b` for
one with just those members. `::: name returned` leaves out the constructor of a class that only the
library makes. griffe reads the source, so no trainer has to be installed.
"""

import re
import textwrap
from pathlib import Path
from typing import Any

import griffe  # type: ignore[import-not-found]  # It is in the site's environment alone.

_NOTE = "<!-- `./dev docs` writes this page from tools/site/python.md.in and the docstrings. -->"
_SPECIAL_METHODS = ("__call__", "__getitem__")
_STARS = {"variadic positional": "*", "variadic keyword": "**"}


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def _prose(thing: Any) -> str:
    text = thing.docstring.value if thing.docstring else ""
    text = re.sub(r"docs/(guides/\w+\.md)", r"[The guide](../\1)", text)
    return re.sub(r"`[^`]*`|<", lambda it: "&lt;" if it[0] == "<" else it[0], text)


def _parameters(function: Any) -> list[str]:
    listed: list[str] = []
    for it in function.parameters:
        stars = _STARS.get(it.kind.value, "")
        if it.kind.value == "keyword-only" and not any(text[0] == "*" for text in listed):
            listed.append("*")
        annotation = f": {it.annotation}" if it.annotation else ""
        default = f" = {it.default}" if it.default and not stars else ""
        if it.name != "self":
            listed.append(stars + it.name + annotation + default)
    return listed


def _signature(name: str, function: Any) -> str:
    """No line ends inside a parameter, whose spaces are hidden from textwrap."""
    parameters = ", ".join(it.replace(" ", "\0") for it in _parameters(function))
    result = "" if function.name == "__init__" else f"\0->\0{function.returns}".replace(" ", "\0")
    lines = textwrap.fill(
        f"{name}({parameters}){result}", 100, subsequent_indent="    ", break_long_words=False
    )
    return lines.replace("\0", " ")


def _member(member: Any) -> str:
    if member.is_function:
        head = _signature(member.name, member)
    else:
        head = f"{member.name}: {member.annotation}" if member.annotation else member.name
    return _wrapped(" ".join(f"- `{head}` {_prose(member)}".split()), "  ")


def _entry(package: Any, line: str) -> str:
    name, has_list, listed = line.removesuffix(" returned").partition(" only")
    thing = package[name]
    parts = [f"### `{name}`"]
    if name == "__version__":  # The build writes its module.
        return f"{parts[0]}\n\nThe version, as a string.\n"
    members = thing.all_members if thing.is_class else {}
    if has_list:
        members = {it: members[it] for it in listed.split()}
    function = thing if thing.is_function else members.get("__init__")
    if function is not None and not line.endswith(" returned"):
        parts.append(f"```python\n{_signature(thing.name, function)}\n```")
    bases = ", ".join(f"`{it}`" for it in thing.bases) if name.endswith("Error") else ""
    parts.append(_prose(thing) + (f" Derives from {bases}." if bases else ""))
    public = (it for key, it in members.items() if key[0] != "_" or key in _SPECIAL_METHODS)
    parts.append("\n".join(map(_member, public)))
    return "\n\n".join(filter(None, parts)) + "\n"


def _options(package: Any, names: set[str]) -> str:
    modules = package["_api"].modules.values()
    classes = {key: it for module in modules for key, it in module.members.items() if key in names}
    lines = []
    for name, options in sorted(classes.items()):
        fields = (f"`{key}: {it.annotation}`" for key, it in options.all_members.items())
        lines.append(_wrapped(f"- **{name}**: {', '.join(fields)}", "  "))
    return "\n".join(lines)


def python_page(root: Path) -> str:
    loader = griffe.GriffeLoader(search_paths=[root / "python_shim"], allow_inspection=False)
    loader.load("_torchcairn_vllm")
    package = loader.load("torchcairn")
    outline = (root / "tools/site/python.md.in").read_text()
    text = re.sub(r"(?m)^::: (.*)", lambda it: _entry(package, it[1]), outline)
    options = _options(package, set(re.findall(r"Unpack\[(\w+)\]", text)))
    text = text.replace("<!-- options -->", options).replace("\n\n\n", "\n\n")
    return f"{_NOTE}\n\n{text}"
