"""Constants that C++ defines. The headers named here explain each."""

from typing import TypeVar

from torchcairn._native import classes

_Class = TypeVar("_Class", bound=type)
_DEFINED = classes.Constants.numbers() | classes.Constants.type_names()


def _from_native(holder: _Class) -> _Class:
    for name in holder.__annotations__:
        setattr(holder, name, _DEFINED[f"{holder.__name__}.{name}"])
    return holder


@_from_native
class Form:
    """What a vertex is stored as: VertexKind in plugin/graph/graph.h."""

    VALUE: int
    TENSOR: int
    DICT: int
    LIST: int
    TUPLE: int
    MODULE: int
    OPTIMIZER: int
    RECORD: int
    PER_RANK: int
    COMPOSITE: int
    OBJECT: int


@_from_native
class Role:
    """How a live vertex takes what was saved: plugin/graph/graph.h."""

    IN_PLACE: int
    FIXED: int
    IMMUTABLE: int
    VARIABLE: int
    LOADER: int
    GENERATOR: int


@_from_native
class OnResize:
    """What per-rank state gets on another number of ranks: plugin/graph/graph.h."""

    MISMATCH: int
    NOTHING: int
    RANK_MODULO_SAVED: int


@_from_native
class Trait:
    """Bits for the other members of VertexTraits in plugin/graph/graph.h."""

    RESIZABLE: int
    ATTACHABLE: int
    INDEPENDENT: int
    IDENTITY: int
    OPTIONAL: int
    OPEN: int


@_from_native
class TensorTrait:
    """Bits for a tensor: TensorTraits in plugin/graph/graph.h."""

    BUFFER: int
    PARAMETER: int
    STEADY: int  # It changes only in an optimizer step.
    FROZEN: int
    UNSHAPED: int


@_from_native
class TypeName:
    """Type names that matching acts on: plugin/graph/graph.h."""

    SAVE_COUNTER: str
    STATE_OF: str
    ANNEX: str
    SHARDS: str
    GENERATORS: str
    MERGED: str  # plugin/graph/ranks.h.
    NUMBERS: str
    KEPT: str
    MATCHED: str
    KEYED: str  # This and the next: plugin/graph/keyed.h.
    KEYED_ENTRY: str
    TRANSIENT: str  # This and the next two: plugin/graph/marks.h.
    REFUSED: str
    ABSENT: str
    TABLE: str  # ops/private/rows.h.


@_from_native
class Limit:
    """plugin/base/limits.h."""

    PLAIN_BYTES: int  # Of all plain values together.
    FIELDS: int
    VERTICES: int
    VALUE_DEPTH: int
    PIECES: int  # Of one tensor.


@_from_native
class Destination:
    """Where a saved tensor has gone: plugin/match/match.h."""

    IN_PLACE: int
    LIKE: int


@_from_native
class LoopAction:
    """What the epoch loop asks for: plugin/training/epoch_loop.h."""

    RESTORE: int
    SAVE: int
    RUN_EPOCH: int
    END: int


@_from_native
class Need:
    """What a manager needs to answer a call of save(): plugin/training/manager_core.h."""

    NOTHING: int
    CALL: int
    METRICS: int


@_from_native
class Closing:
    """How a manager comes to be closed: plugin/training/manager_core.h."""

    CLEAN: int
    AT_EXIT: int
    UNWINDING: int


@_from_native
class Occasion:
    """Why a follower looks for a new step: plugin/serving/step_choice.h."""

    START: int
    ASKED: int
    POLL: int


@_from_native
class Verdict:
    """How a round of a follower's ranks ends: plugin/serving/step_choice.h."""

    AGAIN: int
    SWITCH: int
