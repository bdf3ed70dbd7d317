"""Makes docs/reference/cpp.md from the public headers, without bodies and private members.

It finds declarations by their indentation, which clang-format keeps regular.
"""

import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

_INTRODUCTION = """\
<!-- `./dev docs` writes this page from the headers. Edit those. -->

# C++ API

This page lists every public name of the library, by its header in `plugin/include/torchcairn/`.
All are in the namespace `torchcairn`, and `<torchcairn/torchcairn.h>` includes every header but
`data_loader.h`. [The C++ guide](../guides/cpp.md) shows how to use them.
"""
_EXPORT = "TORCHCAIRN_API "
_TEMPLATE = r"(?:template <.*>\n(?: +.*\n)*)?"
_TYPE = re.compile(_TEMPLATE + r"(?:class|struct|enum class) (?:TORCHCAIRN_API )?([\w:]+)")
_ALIAS = re.compile(_TEMPLATE + r"(?:using|concept|(?:inline )?constexpr \w+) (\w+) =")
_FUNCTION = re.compile(_TEMPLATE + r"[^(]*?(operator\S+?|\w+)\(")
_FORWARD = re.compile(r"(class|struct) (TORCHCAIRN_API )?\w+;")
_EMPTY_TRAITS = re.compile(r"(?m)^struct StateTraits<[^{]*\{\s*\};")  # The guide has their types.
_SIGNATURE = re.compile(_TEMPLATE + r"[\s\S]*?\)( const)?( noexcept)?(?=\s+[:{])")


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """Each declaration that starts in the first column, with the comments and blanks above it."""
    pattern = rf"^((?://.*\n|\n)*)({_TEMPLATE}\S.*\n(?:\n*[ }}].*\n)*)"
    for comment, code in re.findall(pattern, text, re.MULTILINE):
        yield comment, code.rstrip()


def _interface(code: str) -> str:
    if code.endswith("}") and (signature := _SIGNATURE.match(code)):
        return f"{signature[0]};"
    head, opening, members = code.partition("{\n")
    if not opening or not _TYPE.match(code) or code.startswith("enum"):
        return code
    members = re.sub(r"(?ms)^ private:.*?(?=^ public:|\Z)|^ public:\n", "", members[: -len("};")])
    entries = _entries(textwrap.dedent(members))
    shown = "".join(f"{above}{_interface(member)}\n" for above, member in entries)
    access = " public:\n" if re.search(r"(?m)^class ", head) else ""
    return f"{head}{opening}{access}{textwrap.indent(shown, '  ')}}};"


def _without_export(code: str) -> str:
    if code.startswith(_EXPORT):  # Its arguments are aligned past the macro.
        code = code.replace("\n" + " " * len(_EXPORT), "\n")
    return code.replace(_EXPORT, "")


def _prose(comment: str) -> str:
    """An indented line of a comment is code."""
    lines = (it[3:] for it in comment.strip().splitlines())
    parts = []
    for is_code, group in itertools.groupby(lines, lambda it: it.startswith(" ")):
        text = "\n".join(group)
        parts.append(f"```cpp\n{textwrap.dedent(text)}\n```" if is_code else _escaped(text))
    return "\n".join(parts)


def _escaped(line: str) -> str:
    return re.sub(r"`[^`]*`|<", lambda it: "&lt;" if it[0] == "<" else it[0], line)


def markdown_of(header: Path) -> str:
    """A section with a heading for each public name. Empty if the header has none."""
    introduction, _, text = header.read_text().partition("#pragma once\n")
    text = re.sub(r"(?ms)^namespace detail \{.*?^\}  // namespace detail\n", "", text)
    public = "".join(re.findall(r"(?ms)^namespace torchcairn \{\n(.*?)^\}  // namespace", text))
    parts = []
    for comment, code in _entries(public):
        if _FORWARD.fullmatch(code) or _EMPTY_TRAITS.search(code):
            continue
        name = _TYPE.match(code) or _ALIAS.match(code) or _FUNCTION.match(code)
        if name is None:
            raise ValueError(f"{header} declares something that has no known form: {code}")
        if (heading := f"### `{name[1]}`\n") not in parts:
            parts.append(heading)
        parts.append(f"```cpp\n{_without_export(_interface(code))}\n```\n\n{_prose(comment)}\n")
    return "\n".join([f"## {header.name}\n\n{_prose(introduction)}\n", *parts]) if parts else ""


def cpp_page(root: Path) -> str:
    headers = sorted(root.glob("plugin/include/torchcairn/*.h"))
    headers.sort(key=lambda it: it.name != "torchcairn.h")
    text = re.sub(r"\n{3,}", "\n\n", "\n".join([_INTRODUCTION, *map(markdown_of, headers)]))
    return text.replace("```\n\n```cpp\n", "\n").rstrip() + "\n"
