"""Reads torch.distributed.checkpoint directories, without importing anything that they name.

.metadata is a pickle that places each chunk of a tensor in a .distcp file. There, each chunk and
each plain value is a small torch.save file of its own. Without collectives, each rank writes a
.metadata for what it holds.
"""

import contextlib
import dataclasses
import json
import struct
from pathlib import PurePath
from typing import Any

import torch

from torchcairn._formats import torch_files
from torchcairn._formats.files import Chunk, Stretch, Unpickled, blaming, opened, unpacked
from torchcairn._formats.pickles import Unpickler
from torchcairn._native import classes
from torchcairn._native.errors import CorruptionError, UnsupportedError

_DIFFERS = "it differs between the ranks, which each saved their own"


def read(source: classes.Source, indexes: list[str]) -> Unpickled:
    return _Reader(source, indexes[0].rpartition("/")[0]).run(indexes)


class _Reader:
    def __init__(self, source: classes.Source, directory: str) -> None:
        self._source, self._directory = source, directory
        self._out = Unpickled({})
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._items: dict[str, list[tuple[Any, Any]]] = {}  # By file.
        self._wholes: dict[str, torch.Tensor] = {}
        self._values: dict[str, Any] = {}
        self._checksums: dict[tuple[Any, ...], object] = {}  # By key and origin.

    def run(self, indexes: list[str]) -> Unpickled:
        for index in indexes:
            with opened(self._source, index) as file:
                self._plan(_fields_of(Unpickler(file.contents()).load()))
        for name, items in self._items.items():
            with opened(self._source, f"{self._directory}/{name}") as file:
                for index, place in items:
                    self._add_item(file, index, place)
        leaves = self._wholes | self._values
        with blaming(indexes[0]):
            self._out.state = _nest(
                (path, leaves[key])
                for key, path in self._paths.items()
                if key not in self._out.unreadable
            )
        return self._out

    def _plan(self, metadata: dict[str, Any]) -> None:
        paths = metadata.get("planner_data")
        for key, entry in metadata["state_dict_metadata"].items():
            self._paths[key] = paths.get(key, (key,)) if isinstance(paths, dict) else (key,)
            if entry.state:
                properties = entry.state["properties"].state
                dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
                whole = torch.empty(entry.state["size"], dtype=dtype, device="meta")
                if self._wholes.setdefault(key, whole).shape != whole.shape:
                    self._out.unreadable[key] = _DIFFERS
        for item, place in metadata["storage_data"].items():
            name = place.state["relative_path"]
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise CorruptionError(f"it names {name!r}, which is outside its directory")
            self._items.setdefault(name, []).append((item.state, place.state))

    def _add_item(self, file: Stretch, index: dict[str, Any], place: dict[str, Any]) -> None:
        key = index["fqn"]
        if key in self._wholes and (chunk := self._safetensors_chunk(file, key, place)):
            self._add_chunk(key, index["offset"], chunk)
            return
        with contextlib.ExitStack() as cleanup:
            item = file.part(place["offset"], place["length"])
            for extension in reversed(place.get("transform_descriptors") or ()):
                item = cleanup.enter_context(unpacked(file.file.name, _decoded(item, extension)))
            try:
                saved = torch_files.read(item, is_archive=True)
            except UnsupportedError as error:
                saved = Unpickled(None, unreadable={"": str(error)})
            if saved.unreadable:
                self._out.unreadable[key] = min(saved.unreadable.values())
            elif key in self._wholes:
                (chunk,) = saved.chunks
                self._add_chunk(key, index["offset"], chunk)
            elif self._is_first((key,), [it.crc for it in saved.chunks] or repr(saved.state)):
                self._values[key] = saved.state
                self._out.chunks += saved.chunks

    def _safetensors_chunk(self, file: Stretch, key: str, place: dict[str, Any]) -> Chunk | None:
        """In that serialization, all tensors of a file have the offset of one safetensors file."""
        start = place["offset"]
        size, brace = struct.unpack("<Qc", file.part(start, 9).contents())
        if brace != b"{" or size >= 1 << 32:
            return None
        entry = json.loads(file.part(start + 8, size).contents())[key]
        begin, end = entry["data_offsets"]
        stored = file.part(start + 8 + size + begin, end - begin)
        return stored.chunk(self._wholes[key].dtype, 0, entry["shape"])

    def _add_chunk(self, key: str, origin: Any, chunk: Chunk) -> None:
        if self._is_first((key, *origin, *chunk.data.shape), chunk.crc):
            whole = self._wholes[key]
            self._out.chunks.append(dataclasses.replace(chunk, whole=whole, origin=list(origin)))

    def _is_first(self, place: tuple[Any, ...], checksum: object) -> bool:
        """Ranks that save without collectives each write what they all have."""
        is_first = place not in self._checksums
        if self._checksums.setdefault(place, checksum) != checksum:
            self._out.unreadable[place[0]] = _DIFFERS
        return is_first


def _fields_of(metadata: Any) -> Any:
    if not metadata.name.endswith(".Metadata"):
        raise UnsupportedError(f"it holds a pickled {metadata.name!r} instead of DCP's metadata")
    return metadata.state


def _decoded(item: Stretch, extension: str) -> Any:
    if extension != "stream.zstd/1":
        raise UnsupportedError(f"it was written through the extension {extension!r}")
    try:
        import zstandard  # type: ignore[import-not-found, unused-ignore]  # noqa: PLC0415
    except ImportError:
        raise UnsupportedError("it is compressed. Install zstandard to read it") from None
    return zstandard.ZstdDecompressor().stream_reader(item)


class _Branch(dict[Any, Any]):
    """A dict or a list that was flattened. Only a list's names are integers."""

    def finished(self) -> Any:
        items = {name: it.finished() if type(it) is _Branch else it for name, it in self.items()}
        is_list = items and items.keys() == set(range(len(items)))
        return [items[i] for i in range(len(items))] if is_list else items


def _nest(leaves: Any) -> Any:
    root = _Branch()
    for path, leaf in leaves:
        branch = root
        for name in path[:-1]:
            branch = branch.setdefault(name, _Branch())
        if path[-1] in branch:
            raise CorruptionError(f"it has two things at {path!r}")
        branch[path[-1]] = leaf
    return root.finished()
