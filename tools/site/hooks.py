"""MkDocs hooks that bring in what lies outside docs/.

Pages link to each other and to source files by their paths in the repository, so that they read
the same there. On the site, each source file that a page links to gets a page of its own.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from headers import markdown_of
from mkdocs.structure.files import File, InclusionLevel

_ROOT = Path(__file__).parents[2]
_TOP_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")
_HEADERS_GO_HERE = "<!-- The site lists the public headers here. -->"


def _site_path(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _TOP_PAGES.get(path, f"source/{path}.md")


def _followed(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _pages() -> list[str]:
    return [*_TOP_PAGES, *(it.relative_to(_ROOT).as_posix() for it in _ROOT.glob("docs/**/*.md"))]


def on_files(files: Any, config: Any) -> None:
    for path, name in _TOP_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / path)))
    linked = {
        _followed(page, link)
        for page in _pages()
        for link in _LINK.findall((_ROOT / page).read_text())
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
        return posixpath.relpath(_site_path(_followed(path, link[0])), posixpath.dirname(name))

    markdown = _LINK.sub(on_the_site, markdown)
    if _HEADERS_GO_HERE in markdown:
        headers = sorted(_ROOT.glob("plugin/include/torchcairn/*.h"))
        headers.sort(key=lambda it: it.name != "torchcairn.h")
        markdown = markdown.replace(_HEADERS_GO_HERE, "\n".join(map(markdown_of, headers)))
    return markdown
