"""Checkpoints for PyTorch training, through native LibTorch ops."""

from torchcairn._api.checkpoint import Checkpoint
from torchcairn._api.comparing import Change, Diff, diff
from torchcairn._api.converting import ConvertReport, average, convert, export
from torchcairn._api.following import Follower, Lease
from torchcairn._api.groups import store_group
from torchcairn._api.loading import (
    CheckpointInfo,
    TensorInfo,
    inspect,
    load,
    load_asset,
    load_inference,
    verify,
)
from torchcairn._api.manager import Manager
from torchcairn._api.metrics import SaveCost
from torchcairn._api.publishing import publish as _publish
from torchcairn._api.reader import LazyTensor, Reader
from torchcairn._api.reader import open as open  # Not in __all__: it would hide the builtin.
from torchcairn._api.registering import register
from torchcairn._api.restoring import WarmStart, restore, warm_start
from torchcairn._api.runs import CopyReport, copy, trim
from torchcairn._api.saving import SaveHandle, save, save_async
from torchcairn._api.series import Series, SeriesEntry, expose, remove, standing
from torchcairn._api.status import Status
from torchcairn._native.built_with import VERSION as __version__  # noqa: N811
from torchcairn._native.errors import (
    AlreadyExistsError,
    CancelledError,
    CheckpointError,
    ConflictError,
    CorruptionError,
    DivergenceError,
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
from torchcairn._state.batch_sampler import BatchSampler
from torchcairn._state.kinds.boxes import Value
from torchcairn._state.kinds.generators import RNG
from torchcairn._state.kinds.gradients import Gradients
from torchcairn._state.kinds.modules.meta import empty_parameters
from torchcairn._state.kinds.per_rank import PerRank
from torchcairn._state.kinds.shards.by_hand import Sharded

__all__ = [
    "RNG",
    "AlreadyExistsError",
    "BatchSampler",
    "CancelledError",
    "Change",
    "Checkpoint",
    "CheckpointError",
    "CheckpointInfo",
    "ConflictError",
    "ConvertReport",
    "CopyReport",
    "CorruptionError",
    "Diff",
    "DivergenceError",
    "Follower",
    "FormatError",
    "Gradients",
    "GroupError",
    "InvalidArgumentError",
    "LazyTensor",
    "Lease",
    "Manager",
    "MismatchError",
    "NotFoundError",
    "PerRank",
    "Reader",
    "ReplacedError",
    "SaveCost",
    "SaveHandle",
    "Series",
    "SeriesEntry",
    "Sharded",
    "Status",
    "StorageError",
    "TensorInfo",
    "UnsupportedError",
    "Value",
    "VersionError",
    "WarmStart",
    "__version__",
    "average",
    "convert",
    "copy",
    "diff",
    "empty_parameters",
    "export",
    "expose",
    "inspect",
    "load",
    "load_asset",
    "load_inference",
    "register",
    "remove",
    "restore",
    "save",
    "save_async",
    "standing",
    "store_group",
    "trim",
    "verify",
    "warm_start",
]

_publish([globals()[name] for name in (*__all__, "open")])
