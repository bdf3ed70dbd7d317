"""Turns a public C++ header into Markdown, without its bodies and private members.

It finds declarations by their indentation, which clang-format keeps regular.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

_EXPORT = "TORCHCAIRN_API "
_TEMPLATE = r"(?:template <.*>\n(?: +.*\n)*)?"
_TYPE = re.compile(_TEMPLATE + r"(?:class|struct|enum class) (?:TORCHCAIRN_API )?([\w:]+)")
_ALIAS = re.compile(_TEMPLATE + r"(?:using|concept|(?:inline )?constexpr \w+) (\w+) =")
_FUNCTION = re.compile(_TEMPLATE + r"[^(]*?(operator\S+?|\w+)\(")
_FORWARD = re.compile(r"(class|struct) (TORCHCAIRN_API )?\w+;")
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
    return "\n".join(f"  {it}" if it.startswith(" ") else _escaped(it) for it in lines)


def _escaped(line: str) -> str:
    return re.sub(r"`[^`]*`|<", lambda it: "&lt;" if it[0] == "<" else it[0], line)


def markdown_of(header: Path) -> str:
    """A section with a heading for each public name. Empty if the header has none."""
    introduction, _, text = header.read_text().partition("#pragma once\n")
    text = re.sub(r"(?ms)^namespace detail \{.*?^\}  // namespace detail\n", "", text)
    public = "".join(re.findall(r"(?ms)^namespace torchcairn \{\n(.*?)^\}  // namespace", text))
    parts = []
    for comment, code in _entries(public):
        if _FORWARD.fullmatch(code):
            continue
        name = _TYPE.match(code) or _ALIAS.match(code) or _FUNCTION.match(code)
        if name is None:
            raise ValueError(f"{header} declares something that has no known form: {code}")
        if (heading := f"### `{name[1]}`\n") not in parts:
            parts.append(heading)
        parts.append(f"```cpp\n{_without_export(_interface(code))}\n```\n\n{_prose(comment)}\n")
    return "\n".join([f"## {header.name}\n\n{_prose(introduction)}\n", *parts]) if parts else ""
