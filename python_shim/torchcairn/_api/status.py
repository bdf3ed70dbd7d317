"""What a restore did."""

import weakref
from collections.abc import Callable
from typing import Any

from torchcairn._native import classes, wire
from torchcairn._native.calls import call, logger
from torchcairn._state.restoration import Restoration


def _fetch(getter: "Callable[[], classes.Plain]") -> Any:
    return wire.decode(call(getter))


def _warn_of_skipped(outcome: classes.RestoreOutcome) -> None:
    if not call(outcome.is_complete):
        logger.warning(
            "a restore skipped some keys, and nothing looked at its status. Call expect_partial() "
            "on it if that is intended.\n%s",
            _fetch(outcome.table),
        )


class Status:
    """What a restore did, as sorted lists of keys. Saved keys appear as they are after renaming.

    If keys were skipped and the status is dropped without having been looked at, that is logged.
    """

    def __init__(self, restoration: Restoration) -> None:
        self._outcome = restoration.outcome
        self._values = restoration.values
        self._warning = None
        if not call(self._outcome.is_complete):
            self._warning = weakref.finalize(self, _warn_of_skipped, self._outcome)

    def _looked_at(self) -> classes.RestoreOutcome:
        return self.expect_partial()._outcome

    @property
    def restored(self) -> list[str]:
        """In both the checkpoint and the live state, and restored."""
        return list(_fetch(self._outcome.restored))

    @property
    def missing(self) -> list[str]:
        """Live, but not in the checkpoint."""
        return list(_fetch(self._looked_at().missing))

    @property
    def unused(self) -> list[str]:
        """In the checkpoint, but not live."""
        return list(_fetch(self._looked_at().unused))

    @property
    def mismatched(self) -> list[str]:
        """In both, but of another kind, shape or dtype. `reasons` says which."""
        return list(_fetch(self._looked_at().mismatched))

    @property
    def reasons(self) -> dict[str, str]:
        """Why each mismatched key does not fit."""
        return dict(_fetch(self._looked_at().reasons))

    @property
    def pending(self) -> list[str]:
        """Unused keys that a child gets when it is attached."""
        return list(_fetch(self._looked_at().pending))

    @property
    def cast(self) -> list[str]:
        """Restored keys whose dtype was converted."""
        return list(_fetch(self._outcome.cast))

    @property
    def values(self) -> dict[str, Any]:
        """The plain values that were restored, by key."""
        return self._values

    def assert_consumed(self) -> "Status":
        """Raises MismatchError if anything is missing, unused or mismatched."""
        call(self._looked_at().assert_consumed)
        return self

    def assert_existing_objects_matched(self) -> "Status":
        """Raises MismatchError if anything live was not restored."""
        call(self._looked_at().assert_existing_objects_matched)
        return self

    def assert_nontrivial_match(self) -> "Status":
        """Raises MismatchError if nothing was restored."""
        call(self._looked_at().assert_nontrivial_match)
        return self

    def expect_partial(self) -> "Status":
        """Silences the warning about skipped keys."""
        if self._warning is not None:
            self._warning.detach()
        return self

    def drop_pending(self) -> "Status":
        """Closes the checkpoint's files. Children attached from now on keep their own values."""
        call(self._outcome.drop_pending)
        return self

    def __repr__(self) -> str:
        return str(_fetch(self._looked_at().table))
