"""Reads torch.save files. Plain tensors stay where they are until C++ asks for them."""

import contextlib
import io
import pickle
import re
import sys
import threading
import zipfile
from typing import IO, Any

import torch

from torchcairn._formats.files import Chunk, Stretch, Unpickled
from torchcairn._formats.pickles import Unpickler, with_stand_ins
from torchcairn._formats.plain_classes import NUMPY, PLAIN
from torchcairn._native.errors import UnsupportedError

_allowing = threading.Lock()
_IF_TRUSTED = (
    "If you trust the file, load it with torch.load(weights_only=False) and pass its state to "
    "torchcairn.save"
)


def read(stretch: Stretch, *, is_archive: bool = False) -> Unpickled:
    """With `is_archive`, it is known to be torch.save's zip archive, so all else is damage."""
    if not is_archive and stretch.part(0, min(stretch.size, 2)).contents() != b"PK":
        return Unpickled(_load_with_torch(stretch, None))
    with zipfile.ZipFile(stretch) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in records and not is_archive:
            raise UnsupportedError("it is a zip file, but not one from torch.save")
        if any(it.compress_type != zipfile.ZIP_STORED for it in records.values()):
            return Unpickled(_load_with_torch(stretch, archive))
        notes = {
            name: stretch.record(it).contents() for name, it in records.items() if _is_note(name)
        }
        if notes.get("byteorder") == b"big":
            return Unpickled(_load_with_torch(stretch, archive))
        unpickler = _TensorUnpickler(stretch, records)
        state, unreadable = with_stand_ins(unpickler.load())
        if unpickler.unknown and _torch_knows_more(stretch, unpickler.unknown):
            with contextlib.suppress(UnsupportedError):
                return Unpickled(_load_with_torch(stretch, archive))
    if "" in unreadable:
        raise UnsupportedError(f"{unreadable['']}. {_IF_TRUSTED}")
    return Unpickled(state, unpickler.chunks, unreadable, has_stand_ins=True)


def _is_note(record: str) -> bool:
    return record != "data.pkl" and not record.startswith("data/")


class _TensorUnpickler(Unpickler):
    def __init__(self, stretch: Stretch, records: dict[str, zipfile.ZipInfo]) -> None:
        callables: dict[str, Any] = {
            "torch._utils._rebuild_tensor_v2": self._typed_tensor,
            "torch._utils._rebuild_tensor_v3": self._untyped_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        super().__init__(stretch.record(records["data.pkl"]).contents(), callables)
        self._stretch, self._records = stretch, records
        self._storages: dict[str, Stretch] = {}
        self.chunks: list[Chunk] = []

    def persistent_load(self, identity: Any) -> Any:
        _, dtype, name, *_ = identity
        if name not in self._storages:
            self._storages[name] = self._stretch.record(self._records[f"data/{name}"])
        return _Storage(self._storages[name], dtype)

    def _typed_tensor(self, storage: "_Storage", *fields: Any) -> torch.Tensor:
        return self._untyped_tensor(storage, *fields[:5], storage.dtype, *fields[5:])

    def _untyped_tensor(self, storage: "_Storage", *fields: Any) -> torch.Tensor:
        offset, shape, strides, _, _, dtype, *more = fields
        self.chunks.append(chunk := storage.bytes.chunk(dtype, offset, shape, strides))
        if more and more[0]:  # The conjugate and negative bits.
            torch._utils.set_tensor_metadata(chunk.data, more[0])  # type: ignore[no-untyped-call]
        return chunk.data


class _Storage:
    __slots__ = ("bytes", "dtype")

    def __init__(self, stored: Stretch, dtype: torch.dtype) -> None:
        self.bytes, self.dtype = stored, dtype


def _torch_knows_more(stretch: Stretch, unknown: set[str]) -> bool:
    """Such as sparse tensors, or a class that the user has allowed."""
    try:
        refused = torch.serialization.get_unsafe_globals_in_checkpoint(_as_file(stretch))
    except pickle.UnpicklingError:  # It takes only one protocol.
        return False
    return bool(unknown.difference(refused))


def _as_file(stretch: Stretch) -> IO[bytes]:
    return io.BufferedReader(stretch.part(0, stretch.size))


def _load_with_torch(stretch: Stretch, archive: zipfile.ZipFile | None) -> Any:
    """torch.load may read any tensor and checks none, so all are fetched and checked first."""
    stretch.file.fetch(stretch.start, stretch.size)
    records = archive.infolist() if archive else []
    for info in records:
        with archive.open(info) as record:  # type: ignore[union-attr]
            while info.CRC != 0 and record.read(1 << 20):
                pass
    is_mappable = (
        stretch.size == stretch.file.size
        and bool(records)
        and all(it.compress_type == zipfile.ZIP_STORED for it in records)
    )
    source = stretch.file.local if is_mappable else _as_file(stretch)
    try:
        return _weights_only(source, mmap=is_mappable)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}. {_IF_TRUSTED}") from None


def _weights_only(source: str | IO[bytes], *, mmap: bool) -> Any:
    """Raises UnsupportedError for a class that is not allowed."""
    with _allowing:
        # Leaving the context removes its entries, so it must not have any of the user's.
        theirs = torch.serialization.get_safe_globals()
        has_numpy = getattr(sys.modules.get("numpy"), "dtype", None) in theirs
        ours = [entry for entry in PLAIN + ([] if has_numpy else NUMPY) if entry not in theirs]
        try:
            with torch.serialization.safe_globals(ours):
                return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise UnsupportedError(
                    f"it holds a pickled {found[1]!r}, and unpickling that could run code"
                ) from None
            detail = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
            raise UnsupportedError(f"weights_only refuses it: {detail or error}") from None
