"""What to tell someone whose torch has no binding in this installation."""

import json
import shlex
import sys

from torchcairn._native.built_with import VERSION

OLDEST_TORCH = (2, 9)


def _record(name: str) -> str | None:
    """A file that the installer left about torchcairn."""
    from importlib import metadata  # noqa: PLC0415  # Slow, and hardly ever needed.

    try:
        return metadata.distribution("torchcairn").read_text(name)
    except metadata.PackageNotFoundError:
        return None


def _sources() -> str:
    """Where this copy came from, if that was a repository or a directory, or else its release."""
    origin = json.loads(_record("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return "{vcs}+{url}@{commit_id}".format(url=origin["url"], **origin["vcs_info"])
    if origin and not origin["url"].endswith(".whl"):
        return str(origin["url"])
    return f"torchcairn=={VERSION}"


def advice_for(torch_minor: str) -> str:
    python = shlex.quote(sys.executable)
    if (_record("INSTALLER") or "").strip() == "uv":
        install = f"uv pip install --python {python}"
        build = f"TORCHCAIRN_TORCH_PYTHON={python} {install}"
    else:
        install = build = f"{python} -m pip install"
    if tuple(map(int, torch_minor.split("."))) < OLDEST_TORCH:
        return f"It needs torch 2.9 or later:\n  {install} --upgrade torch"
    # The installer's cache would give back the build for the other torch.
    options = "--force-reinstall --no-deps --no-cache-dir --no-binary torchcairn"
    sources = _sources()
    unlisted = "If your index lacks this release, end it with the sources' path or URL instead"
    return (
        "A later torchcairn may have it. This builds one for it in a few minutes, with g++ 12 or "
        f"later{'' if '://' in sources else '. ' + unlisted}:\n"
        f"  {build} {options} {shlex.quote(sources)}"
    )
