"""A library's step on its way to a checkpoint: the live state, and the library's own files."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._api.arguments import SaveOptions, check_names, exclusions, save_arguments
from torchcairn._api.assets import Layer
from torchcairn._api.groups import Members, members_of
from torchcairn._api.saving import SaveHandle, save_state
from torchcairn._native import classes
from torchcairn._native.calls import StrPath, call, path_argument, run
from torchcairn._state.live import LibraryFile


class Draft:
    """The library writes its small files into `folder`. The bulk is named, to come later."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self.files: list[LibraryFile] = []
        self.folder: Path | None = None

    def make_folder(self, step: StrPath, *, is_bulky: bool) -> Path:
        """This rank's own, with the step's name. What may be large stays on the step's disk."""
        parent, name = os.path.split(os.fspath(step).rstrip("/"))
        if is_bulky and "://" not in parent:
            rank = dist.get_rank() if dist.is_initialized() else 0
            root = Path(parent, f"_torchcairn-{rank}-{name}")  # The hub skips such names.
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir(mode=0o700, parents=True)
        else:
            root = Path(tempfile.mkdtemp(prefix="torchcairn-"))
        self.folder = root / (name or "step")
        self.folder.mkdir()
        return self.folder

    def add_safetensors(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.files.append(LibraryFile(name, b"", dict(tensors)))

    def add_torch_file(self, name: str, pickle: bytes, storages: list[torch.Tensor]) -> None:
        self.files.append(LibraryFile(name, pickle, {str(i): it for i, it in enumerate(storages)}))

    def gather(self) -> None:
        """All ranks call it, and the first gets the files that the others have written."""
        folder: Any = self.folder
        is_first = dist.get_rank() == 0
        found = () if is_first else (it for it in folder.rglob("*") if it.is_file())
        own = {it.relative_to(folder): it.read_bytes() for it in found}
        everyones: Any = [None] * dist.get_world_size() if is_first else None
        dist.gather_object(own, everyones)
        for name, contents in (item for each in everyones or () for item in each.items()):
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(contents)

    def release_siblings(self, step: StrPath) -> None:
        """What has been written beside the folder belongs beside the step."""
        folder: Any = self.folder
        parent = os.path.dirname(os.fspath(step).rstrip("/")) or "."  # noqa: PTH120 - Or a URL.
        for entry in set(folder.parent.iterdir()) - {folder}:
            for file in filter(Path.is_file, [entry, *entry.rglob("*")]):
                put_file(file, f"{parent}/{file.relative_to(folder.parent)}")
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def discard(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder.parent, ignore_errors=True)

    def hand_to(
        self,
        start: "Callable[[classes.Description], classes.Save | None]",
        arguments: classes.SaveArguments,
        members: Members,
        options: Mapping[str, Any],
    ) -> "classes.Save | None":
        """The user's `options` may add metadata and assets."""
        assets, theirs = options.get("assets"), options.get("metadata")
        is_first = members.rank == 0
        if self.folder is not None and is_first:
            if callable(assets):
                assets(self.folder)
                assets = None
            call(arguments.add_asset, name="", path=os.fsencode(self.folder), is_handed_over=True)
        running: classes.Save | None = save_state(
            start,
            self.state,
            members,
            arguments,
            metadata={**(theirs or {}), **self.metadata},
            assets=[Layer(assets)],
            exclude=exclusions(options),
            overlap=options.get("overlap", False),
            files=self.files if is_first else (),
        )
        if not is_first:
            self.discard()
        return running

    def save(
        self,
        path: StrPath,
        options: Mapping[str, Any],
        *,
        is_file: bool = False,
        reuse: str | None = None,
    ) -> SaveHandle:
        """In the background, and outside any run. A file has the one torch.save file alone.

        `reuse` is the path of the save before, which is empty for the first.
        """
        plain = {name: it for name, it in options.items() if name not in ("metadata", "assets")}
        check_names(dict.fromkeys(plain.keys() - {"overlap"}), SaveOptions)
        members = members_of(options, collective=True)
        arguments = save_arguments(members, plain)
        call(arguments.set_wishes, is_file=is_file)
        if reuse is not None:
            call(arguments.reuse, os.fsencode(reuse))
        place = path_argument(path)
        running: Any = self.hand_to(
            lambda live: run(classes.Save.in_background, live, place, arguments),
            arguments,
            members,
            options,
        )
        return SaveHandle(running, path)


def put_files(folder: StrPath, destination: str) -> None:
    """Copies all below a local folder to a store, in place of what has those names."""
    for file in (it for it in Path(folder).rglob("*") if it.is_file()):
        put_file(file, f"{destination.rstrip('/')}/{file.relative_to(folder)}")


def put_file(source: StrPath, destination: StrPath) -> None:
    run(classes.Series.put_file, path_argument(source), path_argument(destination))
