"""torch.save without the writing, and torch.load with the checksums that it leaves unread."""

import argparse
import collections
import contextlib
import ctypes
import datetime
import decimal
import io
import pathlib
import pickle
import sys
import typing
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from torchcairn._native.errors import CorruptionError

_serialization: Any = torch.serialization
SAFETENSORS_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.float4_e2m1fn_x2),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}


def is_ordinary(thing: Any) -> bool:
    """A tensor that safetensors can hold: of no subclass, and so no shard either."""
    return (
        type(thing) in (torch.Tensor, torch.nn.Parameter)
        and thing.layout == torch.strided
        and thing.dtype in SAFETENSORS_DTYPES
        and not (thing.is_nested or thing.is_conj() or thing.is_neg())
    )


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    is_dense = tensor.permute(outermost_first).is_contiguous()
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], stand_in: Callable[[Any], Any]) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self._stand_in = stand_in
        self.records: list[torch.Tensor] = []
        self._numbers: dict[tuple[int, torch.dtype], int] = {}
        self._owners: dict[int, torch.Tensor] = {}

    def reducer_override(self, thing: Any) -> Any:
        # torch.load(weights_only=True) can make these two, but cannot fill them afterwards.
        if type(thing) is collections.defaultdict:
            return type(thing), (thing.default_factory, dict(thing))
        if type(thing) is collections.deque:
            return type(thing), (list(thing), thing.maxlen)
        other = self._stand_in(thing)
        return NotImplemented if other is None else other.__reduce_ex__(2)

    def persistent_id(self, thing: Any) -> Any:
        if is_ordinary(thing) and _fills_its_storage(thing):
            self._owners[thing.untyped_storage()._cdata] = thing
        if not isinstance(thing, torch.storage.TypedStorage | torch.UntypedStorage):
            return None
        if isinstance(thing, torch.UntypedStorage):
            storage, kind, dtype = thing, torch.UntypedStorage, torch.uint8
        else:
            storage, dtype = thing._untyped_storage, thing.dtype
            kind = getattr(torch, thing._pickle_storage_type())  # type: ignore[no-untyped-call]
        number = self._numbers.setdefault((storage._cdata, dtype), len(self.records))
        if number == len(self.records):
            owner = self._owners.get(storage._cdata)
            flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
            self.records.append(flat.set_(storage) if owner is None else owner.detach())
        size = storage.nbytes() // dtype.itemsize
        return "storage", kind, str(number), _serialization.location_tag(storage), size


def pickled(
    thing: object, stand_in: Callable[[Any], Any] = lambda _: None
) -> tuple[bytes, list[torch.Tensor]]:
    """What torch.save would write: the pickle, and for each storage a tensor that fills it."""
    file = io.BytesIO()
    pickler = _Pickler(file, stand_in)
    pickler.dump(thing)
    return file.getvalue(), pickler.records


def load_verified(file: IO[bytes], name: str, load: Callable[..., Any], map_location: Any) -> Any:
    """Calls `load(file, map_location)`, and checks each storage as that has read it."""
    start = file.read(2)
    file.seek(0)
    if start.startswith(pickle.PROTO):  # The form before zip has no checksums.
        return load(file, map_location)
    move = _serialization._get_restore_location(map_location)

    def check_and_move(storage: Any, location: str) -> Any:
        size = storage.nbytes()
        contents = (ctypes.c_char * size).from_address(storage.data_ptr()) if size else b""
        # Each record vouches for one storage, or one that was zeroed could pass for another.
        own = (zlib.crc32(contents), size)
        own = own if sums[own] else (0, size)  # Zero stands for no checksum.
        if size and not sums[own]:
            raise zipfile.BadZipFile("a tensor fails its checksum")
        sums[own] -= 1
        return move(storage, location)

    try:
        sums = _checksums_of_storages(file)
        return load(file, check_and_move)
    except (zipfile.BadZipFile, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise
        raise CorruptionError(f"{name!r} is damaged: {error}") from error


def _checksums_of_storages(file: IO[bytes]) -> collections.Counter[tuple[int, int]]:
    """It checks all other records at once."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            for record in records:
                if record.CRC and pathlib.PurePosixPath(record.filename).parent.name != "data":
                    archive.read(record)
    except (ValueError, EOFError, NotImplementedError) as error:
        raise zipfile.BadZipFile(str(error)) from error
    file.seek(0)
    return collections.Counter((it.CRC, it.file_size) for it in records)


def _plain_classes() -> Iterator[Any]:
    yield from (argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath, uuid.UUID)
    yield from (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)
    yield from (datetime.timezone, decimal.Decimal, collections.deque, collections.defaultdict)
    yield from (bytes, range, frozenset, int, float, list, dict)
    if numpy := sys.modules.get("numpy"):
        yield from (numpy.ndarray, numpy.dtype, numpy.zeros(0).__reduce__()[0])
        yield numpy.float64().__reduce__()[0]
        yield from {type(numpy.dtype(it)) for it in "?" + numpy.typecodes["AllFloat"] + "bBhHiIlL"}
    if omegaconf := sys.modules.get("omegaconf"):
        yield from (omegaconf.DictConfig, omegaconf.ListConfig, omegaconf.AnyNode, typing.Any)
        yield from (omegaconf.base.Metadata, omegaconf.base.ContainerMetadata)


@contextlib.contextmanager
def plain_data_allowed() -> Iterator[None]:
    """Lets torch.load(weights_only=True) make what is mere data."""
    # Leaving the context removes its entries, so it must not have any of the user's.
    theirs = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([it for it in _plain_classes() if it not in theirs]):
        yield


def to_tensor(thing: object) -> torch.Tensor:
    """Its torch.save file, which any reader then takes for plain bytes."""
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def from_tensor(tensor: torch.Tensor, weights_only: bool | None = None) -> Any:
    tensor = tensor.cpu()
    file = io.BytesIO(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    with plain_data_allowed():
        return torch.load(file, "cpu", weights_only=weights_only)
