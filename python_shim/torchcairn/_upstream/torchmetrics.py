"""The private attributes of torchmetrics' metrics."""

from operator import attrgetter
from typing import Any

UPDATE_COUNT = "_update_count"

# Dicts by the name of a declared state.
defaults_of = attrgetter("_defaults")
reductions_of = attrgetter("_reductions")
persistence_of = attrgetter("_persistent")


def counts_before_sync(metric: Any) -> dict[str, Any]:
    """This rank's states inside sync_context(), where the attributes hold those of all ranks."""
    return (metric._cache or {}) if metric._is_synced else {}


def forget_result(metric: Any) -> None:
    metric._computed = None
