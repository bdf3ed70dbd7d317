"""MkDocs hooks that keep the API pages current, and bring in what lies outside docs/.

Pages link to each other and to source files by their paths in the repository, so that they read
the same there. On the site, each source file that a page links to gets a page of its own.
"""

import logging
import posixpath
import re
from pathlib import Path
from typing import Any

from headers import cpp_page
from mkdocs.structure.files import File, InclusionLevel
from package import python_page

_ROOT = Path(__file__).parents[2]
_TOP_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}
# It passes over blocks of code, where C++'s `operator[](name)` would look like a link.
_LINK = re.compile(r"^```.*?^```|(?<=\]\()(?!https?:)([^)#]+)", re.DOTALL | re.MULTILINE)
_GENERATED = {"docs/reference/python.md": python_page, "docs/reference/cpp.md": cpp_page}


def _site_path(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _TOP_PAGES.get(path, f"source/{path}.md")


def _followed(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _pages() -> list[str]:
    return [*_TOP_PAGES, *(it.relative_to(_ROOT).as_posix() for it in _ROOT.glob("docs/**/*.md"))]


def on_pre_build(**_: Any) -> None:
    """The warning fails the build, so CI fails for a page that was committed out of date."""
    for path, make in _GENERATED.items():
        if (text := make(_ROOT)) != (_ROOT / path).read_text():
            (_ROOT / path).write_text(text)
            logger = logging.getLogger("mkdocs.hooks")
            logger.warning("%s was out of date, and has been written again. Commit it", path)


def on_files(files: Any, config: Any) -> None:
    for path, name in _TOP_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / path)))
    linked = {
        _followed(page, link)
        for page in _pages()
        for link in _LINK.findall((_ROOT / page).read_text())
        if link
    }
    for path in linked:
        file, name = _ROOT / path, _site_path(path)
        if name.startswith("source/") and file.is_file():  # MkDocs reports the others as broken.
            text = f"# {path}\n\n````{file.suffix[1:]}\n{file.read_text()}````\n"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, name, content=text, inclusion=hidden))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    name = page.file.src_uri
    path = next((it for it in _pages() if _site_path(it) == name), None)
    if path is None:
        return markdown

    def on_the_site(link: re.Match[str]) -> str:
        if link[1] is None:
            return link[0]
        return posixpath.relpath(_site_path(_followed(path, link[0])), posixpath.dirname(name))

    return _LINK.sub(on_the_site, markdown)
