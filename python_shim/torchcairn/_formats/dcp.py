"""Reads torch.distributed.checkpoint directories, without importing anything that they name.

.metadata is a pickle that places each chunk of a tensor in a .distcp file. There, each chunk and
each plain value is a small torch.save file of its own.
"""

import io
import mmap
import pickle
import struct
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchcairn._formats import torch_files
from torchcairn._native.errors import CorruptionError, UnsupportedError


class _Inert:
    """Stands for every class and function in a pickle, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "builtins": {"getattr"},  # Some releases of Python 3.11 pickle an enum's member so.
    "torch.serialization": {"_get_layout"},
    "torch.storage": {"UntypedStorage"},
    "torch._utils": {"_rebuild_tensor_v2", "_rebuild_tensor_v3"},
    "pathlib": {"Path", "PosixPath", "WindowsPath"},
    "pathlib._local": {"Path", "PosixPath", "WindowsPath"},
}
_STORAGE_DTYPES = torch.storage._storage_type_to_dtype_map()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()):
            return _Inert
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (module, name) == ("torch", "Size"):
            return tuple
        dtype = vars(torch).get(name)
        if module == "torch" and (isinstance(dtype, torch.dtype) or name in _STORAGE_DTYPES):
            return _STORAGE_DTYPES.get(name, dtype)
        raise UnsupportedError(
            f"it holds a pickled {f'{module}.{name}'!r}, and unpickling that could run code"
        )

    def persistent_load(self, identity: Any) -> Any:
        return identity


class _Item(io.RawIOBase):
    """A stretch of a .distcp file, as a file."""

    def __init__(self, contents: mmap.mmap, start: int, size: int) -> None:
        if not 0 <= start <= start + size <= len(contents):
            raise CorruptionError("it is cut short")
        self._contents, self._start, self._size, self._at = contents, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = min(max(offset + (0, self._at, self._size)[whence], 0), self._size)
        return self._at

    def read(self, size: int = -1) -> bytes:
        first = self._start + self._at
        return self._contents[first : self._start + self.seek(self._size if size < 0 else size, 1)]

    def records(self) -> dict[str, zipfile.ZipInfo]:
        with zipfile.ZipFile(self) as archive:
            return {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def position_of(self, record: zipfile.ZipInfo) -> int:
        """Of its bytes, in the whole file."""
        self.seek(record.header_offset)
        start = record.header_offset + 30 + sum(struct.unpack("<26xHH", self.read(30)))
        if record.compress_type != zipfile.ZIP_STORED or start + record.file_size > self._size:
            raise CorruptionError(f"its record {record.filename!r} is malformed")
        return int(self._start + start)

    def contents_of(self, record: zipfile.ZipInfo) -> bytes:
        start = self.position_of(record)
        contents = self._contents[start : start + record.file_size]
        if record.CRC not in (0, zlib.crc32(contents)):
            raise CorruptionError(f"its record {record.filename!r} fails its checksum")
        return contents


@dataclass
class Chunk:
    """plugin/interop/pickle/chunked_source.h explains the fields."""

    whole: torch.Tensor
    origin: list[int]
    data: torch.Tensor
    stored_bytes: torch.Tensor
    crc: int
    file: str


@dataclass
class Unpickled:
    state: Any  # A tensor that has chunks is on the meta device.
    chunks: list[Chunk] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)


def read(directory: str) -> Unpickled:
    return _Reader(Path(directory)).run()


class _Reader:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._out = Unpickled({})
        self._wholes: dict[str, torch.Tensor] = {}
        self._leaves: dict[str, Any] = {}

    def run(self) -> Unpickled:
        index = self._directory / ".metadata"
        with torch_files.blaming(str(index)):
            metadata = _Unpickler(io.BytesIO(index.read_bytes())).load().state
            by_file = self._plan(metadata)
        for name, items in by_file.items():
            self._read_file(self._directory / name, items)
        with torch_files.blaming(str(index)):
            paths = metadata.get("planner_data") or {}
            self._out.state = _nest(
                (paths.get(key, (key,)), self._leaves[key])
                for key in metadata["state_dict_metadata"]
                if key not in self._out.unreadable
            )
        return self._out

    def _plan(self, metadata: dict[str, Any]) -> dict[str, list[tuple[Any, Any]]]:
        for key, entry in metadata["state_dict_metadata"].items():
            if entry.state:
                properties = entry.state["properties"].state
                dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
                self._wholes[key] = torch.empty(entry.state["size"], dtype=dtype, device="meta")
        self._leaves.update(self._wholes)
        by_file: dict[str, list[tuple[Any, Any]]] = {}
        for item, place in metadata["storage_data"].items():
            name = place.state["relative_path"]
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CorruptionError(f"it names {name!r}, which is outside its directory")
            if extensions := place.state.get("transform_descriptors"):
                raise UnsupportedError(f"its files were written through {extensions!r}")
            by_file.setdefault(name, []).append((item.state, place.state))
        return by_file

    def _read_file(self, path: Path, items: list[tuple[Any, Any]]) -> None:
        if not path.is_file():
            raise CorruptionError(f"{str(path)!r} is missing")
        with (
            torch_files.blaming(str(path)),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
        ):
            storage = torch_files.map_file(str(path))
            for index, place in items:
                item = _Item(contents, place["offset"], place["length"])
                if index["fqn"] in self._wholes:
                    self._add_chunk(index, item, storage, str(path))
                else:
                    self._add_value(index["fqn"], item)

    def _add_chunk(self, index: dict[str, Any], item: _Item, storage: Any, file: str) -> None:
        records = item.records()
        if "byteorder" in records and item.contents_of(records["byteorder"]) != b"little":
            raise UnsupportedError("it was written on a big-endian machine")
        pickled = _Unpickler(io.BytesIO(item.contents_of(records["data.pkl"]))).load()
        (_, dtype, name, *_), offset, shape, strides, _, _, *more = pickled.arguments
        if dtype is _Inert:
            dtype, *more = more
        record = records[f"data/{name}"]
        where = storage, item.position_of(record), record.file_size
        data = torch_files.view_of(*where, dtype, offset, shape, strides)
        if more and more[0]:  # The conjugate and negative bits.
            torch._utils.set_tensor_metadata(data, more[0])  # type: ignore[no-untyped-call]
        stored = torch_files.view_of(*where, torch.uint8, 0, (record.file_size,))
        origin = list(torch.Size(index["offset"]))
        self._out.chunks.append(
            Chunk(self._wholes[index["fqn"]], origin, data, stored, record.CRC, file)
        )

    def _add_value(self, key: str, item: _Item) -> None:
        for record in item.records().values():
            item.contents_of(record)
        item.seek(0)
        try:
            self._leaves[key] = torch_files.unpickle(io.BytesIO(item.read()))
        except UnsupportedError as error:
            self._out.unreadable[key] = str(error)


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
