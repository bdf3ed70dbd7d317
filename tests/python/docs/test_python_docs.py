"""The Python snippets of these pages run, in order, as they stand."""

import contextlib
import io
import os
import re

import pytest

from helpers import ROOT
from ranks import run_ranks


def run_page(_rank, page, folder):
    os.chdir(folder)
    text = (ROOT / page).read_text()
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert snippets
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec("\n".join(snippets), {})
    for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert shown in printed.getvalue()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/guides/{it}.md" for it in ("saving", "state", "manager", "tools", "serving")),
    ],
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(0, page, tmp_path)


def test_objects_page(tmp_path):
    """What it registers would outlast it in this process."""
    run_ranks(1, run_page, "docs/guides/objects.md", tmp_path)


def test_distributed_page(tmp_path):
    run_ranks(2, run_page, "docs/guides/distributed.md", tmp_path)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
