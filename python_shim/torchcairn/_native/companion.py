"""Finds the package torchcairn-remote. The command's launcher runs this file too."""

import importlib.util
import os


def point_to_remote_driver() -> None:
    """The library looks beside its own package, but an installer may put the two far apart."""
    package = importlib.util.find_spec("torchcairn_remote")
    if package and package.submodule_search_locations:
        directory = next(iter(package.submodule_search_locations))
        os.environ.setdefault("TORCHCAIRN_REMOTE_PATH", f"{directory}/lib")
