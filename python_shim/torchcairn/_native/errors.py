"""The errors, which mirror those in <torchcairn/errors.h>."""

import re


class CheckpointError(RuntimeError):
    """The base of all of torchcairn's errors."""


class NotFoundError(CheckpointError):
    """There is no such checkpoint, step, key or asset."""


class CorruptionError(CheckpointError):
    """Stored bytes are damaged or missing."""


class FormatError(CorruptionError):
    """The file is something else, or is damaged past recognition."""


class VersionError(CheckpointError):
    """The checkpoint needs a newer torchcairn."""


class MismatchError(CheckpointError):
    """The saved and the live state do not fit, or the ranks' states do not fit each other."""


class StorageError(CheckpointError):
    """The file system refused or failed."""


class ConflictError(CheckpointError):
    """Another writer committed to the same path first, or a tensor changed during its snapshot."""


class ReplacedError(CheckpointError):
    """The checkpoint was replaced or deleted while it was being read."""


class AlreadyExistsError(CheckpointError):
    """The path holds something that torchcairn will not overwrite."""


class UnsupportedError(CheckpointError):
    """The state holds something that cannot be saved or restored."""


class InvalidArgumentError(CheckpointError, ValueError):
    """An argument or option makes no sense."""


class GroupError(CheckpointError):
    """A rank died, never arrived or was doing something else."""


class CancelledError(CheckpointError):
    """Another rank was interrupted."""


class DivergenceError(CheckpointError):
    """The step to resume from has NaN or infinity in a parameter that was finite before."""


_BY_NAME: dict[str, type[CheckpointError]] = {
    name: cls for name, cls in globals().items() if name.endswith("Error")
}


def from_native(error: RuntimeError) -> CheckpointError:
    """The typed error that a native call's RuntimeError carries in its text."""
    found = re.search(r"torchcairn\.(\w+Error): (.*)", str(error), re.DOTALL)
    if found and found[1] in _BY_NAME:
        return _BY_NAME[found[1]](found[2])
    return CheckpointError(str(error))


def to_native(error: Exception) -> str:
    """The text in which an error travels to the other ranks."""
    name = type(error).__name__
    if _BY_NAME.get(name) is type(error):
        return f"torchcairn.{name}: {error}"
    return f"torchcairn.CheckpointError: {name}: {error}"
