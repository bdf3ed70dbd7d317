"""The reference and the troubleshooting page keep up with the source."""

import ast
import re
import runpy

import pytest

import torchcairn as tc
from helpers import ROOT
from pages import blocks, text_of

HEADERS = sorted(ROOT.glob("plugin/include/torchcairn/*.h"))
GENERATOR = runpy.run_path(str(ROOT / "tools/site/headers.py"))
markdown_of = GENERATOR["markdown_of"]


def integration_names():
    """Those in a module's __all__, or without one its public functions."""
    for file in ROOT.glob("python_shim/torchcairn/integrations/[a-z]*.py"):
        source = file.read_text()
        listed = re.search(r"__all__ = (\[.*?\])", source, re.DOTALL)
        names = ast.literal_eval(listed[1]) if listed else re.findall(r"\ndef ([a-z]\w*)", source)
        yield from (f"integrations.{file.stem}.{name}" for name in names)


def test_every_public_python_name_is_listed_once():
    """`./dev docs`, which has griffe, checks that the rest of the page is current."""
    listed = re.findall(r"(?m)^### `(.*)`$", text_of("docs/reference/python.md"))
    assert sorted(listed) == sorted([*tc.__all__, "open", *integration_names()])


def test_the_cpp_page_is_current():
    assert text_of("docs/reference/cpp.md") == GENERATOR["cpp_page"](ROOT), "run ./dev docs"


@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header.name)
def test_every_public_cpp_function_and_type_is_listed(header):
    """A cruder reading of the header than the site's: what starts a line outside private parts."""
    hidden = r"^namespace (?!torchcairn ).*?^\}  // namespace|^( *) private:.*?^\1\};|//.*?$"
    public = re.sub(hidden, "", header.read_text(), flags=re.DOTALL | re.MULTILINE)
    types = re.findall(r"(?m)(?:class|struct|^using) (?:TORCHCAIRN_API )?(\w+) [{:=]", public)
    functions = re.findall(r"(?m)^(?:  )?(?!return )[\w\[][^=(\n]* (\w+\()", public)
    shown = markdown_of(header)
    assert [name for name in types + functions if name not in shown] == []
    assert "private:" not in shown


def test_a_header_loses_only_bodies_and_private_members(tmp_path):
    shown = """\
class Box {
 public:
  // Makes one.
  explicit Box(int size = {})@ : size_{size} {}@

  template <typename T>
    requires requires(T item) { item.size(); }
  bool holds(T item) const@ {
    return item.size() < size_;
  }@
"""
    code = shown.replace("@", "") + "\n private:\n  int size_;\n};"
    header = tmp_path / "box.h"
    body = f"namespace torchcairn {{\n\nclass Lid;\n\n// In <dir>.\n{code}\n\n}}  // namespace"
    header.write_text(f"// Boxes.\n#pragma once\n\n{body}\n")
    interface = re.sub("@.*?@", ";", shown, flags=re.DOTALL)
    assert markdown_of(header) == (
        f"## box.h\n\nBoxes.\n\n### `Box`\n\n```cpp\n{interface}}};\n```\n\nIn &lt;dir>.\n"
    )


def test_every_quoted_message_is_in_the_source():
    """The text around each "..." must be in one line, once adjacent literals are joined."""
    files = [*ROOT.glob("plugin/**/*.cc"), *ROOT.glob("plugin/**/*.h")]
    files += ROOT.glob("python_shim/**/*.py")
    source = re.sub(r'"\s*\n\s*f?"', "", "\n".join(file.read_text() for file in files))
    lines = [line for line in source.splitlines() if '"' in line]

    def exists(message):
        parts = message.split("...")
        pattern, longest = re.compile(".*".join(map(re.escape, parts))), max(parts, key=len)
        return any(longest in line and pattern.search(line) for line in lines)

    messages = "".join(blocks("docs/guides/troubleshooting.md", "text")).splitlines()
    assert [message for message in messages if not exists(message)] == []
