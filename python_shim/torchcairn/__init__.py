"""Checkpoints for PyTorch training, through native LibTorch ops."""

from torchcairn import _native, _ops
from torchcairn._build import VERSION as __version__  # noqa: N811
from torchcairn._checkpoint import Checkpoint
from torchcairn._converting import ConvertReport, convert
from torchcairn._distributed import store_group
from torchcairn._errors import (
    AlreadyExistsError,
    CancelledError,
    CheckpointError,
    ConflictError,
    CorruptionError,
    FormatError,
    GroupError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    StorageError,
    UnsupportedError,
    VersionError,
)
from torchcairn._loading import (
    CheckpointInfo,
    TensorInfo,
    inspect,
    load,
    load_asset,
    load_inference,
    verify,
)
from torchcairn._manager import Manager
from torchcairn._restoring import WarmStart, restore, warm_start
from torchcairn._saving import SaveHandle, save, save_async
from torchcairn._status import Status
from torchcairn._wrappers import RNG, PerRank, Sharded, Value

__all__ = [
    "RNG",
    "AlreadyExistsError",
    "CancelledError",
    "Checkpoint",
    "CheckpointError",
    "CheckpointInfo",
    "ConflictError",
    "ConvertReport",
    "CorruptionError",
    "FormatError",
    "GroupError",
    "InvalidArgumentError",
    "Manager",
    "MismatchError",
    "NotFoundError",
    "PerRank",
    "ReplacedError",
    "SaveHandle",
    "Sharded",
    "Status",
    "StorageError",
    "TensorInfo",
    "UnsupportedError",
    "Value",
    "VersionError",
    "WarmStart",
    "__version__",
    "convert",
    "inspect",
    "load",
    "load_asset",
    "load_inference",
    "restore",
    "save",
    "save_async",
    "store_group",
    "verify",
    "warm_start",
]

_ops.keep_out_of_graphs(_native.call, *map(globals().get, __all__))
