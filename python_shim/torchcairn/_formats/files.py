"""Files at any address as streams, zip archives and mapped tensors."""

import contextlib
import io
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch

from torchcairn._native import classes, wire
from torchcairn._native.calls import run
from torchcairn._native.errors import CheckpointError, CorruptionError, NotFoundError, StorageError


@dataclass
class Chunk:
    """plugin/interop/pickle/chunked_source.h explains the fields."""

    whole: torch.Tensor
    origin: list[int]
    data: torch.Tensor
    stored_bytes: torch.Tensor
    crc: int
    file: str
    offset: int  # Negative if the bytes are not mapped from `file`.


@dataclass
class Unpickled:
    state: Any  # A tensor that has several chunks is on the meta device.
    chunks: list[Chunk] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    has_stand_ins: bool = False  # Whether `state` has a text at each unreadable key.


class File:
    """A mapped file. One at a URL is a local copy, with only the stretches that were fetched."""

    def __init__(self, name: str, local: str, source: "classes.Source | None" = None) -> None:
        self.name, self.local, self._source = name, local, source
        self.is_unpacked = source is None and local != name
        self._descriptor = os.open(local, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size
        self.storage = map_file(local)

    def fetch(self, offset: int, size: int) -> None:
        if self._source is not None:
            run(self._source.fetch, os.fsencode(self.name), offset, size)

    def read(self, offset: int, size: int) -> bytes:
        self.fetch(offset, size)
        return os.pread(self._descriptor, size, offset)

    def close(self) -> None:
        """The mapping lasts as long as its tensors."""
        os.close(self._descriptor)
        self._source = None  # Or its copies would stay on disk until cycles are collected.


@contextlib.contextmanager
def opened(source: classes.Source, name: str) -> Iterator["Stretch"]:
    """All of a file. Whatever reading it raises becomes a typed error that names it."""
    is_local = name.startswith("/")
    try:
        local = name if is_local else wire.decode(run(source.fetch, os.fsencode(name), 0, 0))
    except NotFoundError:
        local = None
    if local is None or not Path(local := os.fsdecode(local)).exists():
        raise CorruptionError(f"{name!r} is missing")
    with blaming(name), contextlib.closing(File(name, local, None if is_local else source)) as file:
        yield Stretch(file, 0, file.size)


@contextlib.contextmanager
def unpacked(name: str, stream: IO[bytes]) -> Iterator["Stretch"]:
    """What is compressed in the file `name`, by way of the disk, since it may not fit in memory."""
    with tempfile.NamedTemporaryFile(prefix="torchcairn-") as scratch:
        shutil.copyfileobj(stream, scratch)
        scratch.flush()
        with contextlib.closing(File(name, scratch.name)) as file:
            yield Stretch(file, 0, file.size)


class Stretch(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: File, start: int, size: int, crc: int = 0) -> None:
        if not 0 <= start <= start + size <= file.size:
            raise CorruptionError("it is cut short")
        self.file, self.start, self.size, self.crc, self._at = file, start, size, crc, 0
        self._mapped: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = min(max(offset + (0, self._at, self.size)[whence], 0), self.size)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(self.start + self._at, min(len(buffer), self.size - self._at))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def part(self, offset: int, size: int, crc: int = 0) -> "Stretch":
        if not 0 <= offset <= offset + size <= self.size:
            raise CorruptionError("it is cut short")
        return Stretch(self.file, self.start + offset, size, crc)

    def contents(self) -> bytes:
        """Checked, unless its checksum is zero: torch can be told to compute none."""
        contents = self.file.read(self.start, self.size)
        if self.crc not in (0, zlib.crc32(contents)):
            raise CorruptionError(f"the record at byte {self.start} fails its checksum")
        return contents

    def record(self, info: zipfile.ZipInfo) -> "Stretch":
        """Of the zip archive that this is. The record must not be compressed."""
        header = self.part(info.header_offset, 30).contents()
        start = info.header_offset + len(header) + sum(struct.unpack("<26xHH", header))
        return self.part(start, info.file_size, info.CRC)

    def chunk(self, dtype: torch.dtype, *geometry: Any, skip: int = 0) -> Chunk:
        """A whole tensor on these bytes, from `skip` on. Nothing is read yet."""
        if self._mapped is None:  # Shared, so that views of one storage are seen to be tied.
            self._mapped = self.file.storage[self.start : self.start + self.size]
        storage = self._mapped[skip:] if skip else self._mapped
        data = _view(storage, dtype, *geometry)
        stored = _view(self._mapped, torch.uint8, 0, (self.size,))
        offset = -1 if self.file.is_unpacked else self.start
        return Chunk(data, [0] * data.ndim, data, stored, self.crc, self.file.name, offset)


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Gives a typed error for whatever reading a file raises: bad input can raise anything."""
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"cannot read {path!r}: {error}") from None
    except (PermissionError, IsADirectoryError) as error:
        raise StorageError(f"cannot read {path!r}: {error.strerror}") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise CorruptionError(f"{path!r} is damaged or cut short: {reason}") from error


def _view(storage: Any, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    """`geometry` is the tensor's offset, shape and strides."""
    if 0 in geometry[1]:  # It would share the next tensor's address.
        return torch.empty(geometry[1], dtype=dtype, device="cpu")
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)


def view_of(storage: Any, start: int, size: int, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    """A dense tensor on some bytes of a mapped file."""
    return _view(storage[start : start + size], dtype, 0, shape)


def map_file(path: str) -> Any:
    size = Path(path).stat().st_size
    return torch.UntypedStorage.from_file(path, False, size)
