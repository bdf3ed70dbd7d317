"""The manual's pages, and the code in them."""

import contextlib
import io
import os
import re
import subprocess

from command import PROGRAM
from helpers import ROOT

PAGES = sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))


def text_of(page):
    return (ROOT / page).read_text()


def blocks_in(text, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [block for name, block in found if name == language]


def blocks(page, language):
    found = blocks_in(text_of(page), language)
    assert found
    return found


def run_page(_rank, page, folder, names=(), places=()):
    """Runs the page's Python in order. Its blocks of text must be among what that prints.

    `names` are those that it takes as given. `places` has a stand-in for each path or server of
    its that lies outside `folder`.
    """
    os.chdir(folder)
    code = "\n".join(blocks(page, "python"))
    for place, stand_in in dict(places).items():
        assert place in code
        code = code.replace(place, stand_in)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, dict(names))
    for shown in blocks_in(text_of(page), "text"):
        assert shown in printed.getvalue()


def run_shell(line, folder, code=0):
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", line],
        cwd=folder,
        env={**os.environ, "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == code, line + result.stdout + result.stderr
    return result.stdout
