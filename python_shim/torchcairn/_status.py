"""What a restore did."""

import weakref
from typing import Any

from torchcairn import _native


class Outcome:
    """The native status. It outlives the Status while children can still be attached."""

    def __init__(self, handle: Any, *, complete: bool) -> None:
        self.handle = handle
        self.complete = complete
        self.values: dict[str, Any] = {}
        self._fetched: dict[str, Any] | None = None

    def fetch(self, name: str) -> Any:
        fetched = self._fetched or _native.call("_status", subject=self.handle).value
        self._fetched = fetched
        return fetched[name]

    def changed(self) -> None:
        self._fetched = None


def _warn_of_skipped(outcome: Outcome) -> None:
    if any(outcome.fetch(name) for name in ("missing", "unused", "mismatched")):
        _native.logger.warning(
            "a restore skipped some keys, and nothing looked at its status. Call expect_partial() "
            "on it if that is intended.\n%s",
            outcome.fetch("table"),
        )


class Status:
    """Sorted lists of keys. Saved keys appear as they are after renaming.

    If keys were skipped and the status is dropped without having been looked at, that is logged.
    """

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._warning = (
            None if outcome.complete else weakref.finalize(self, _warn_of_skipped, outcome)
        )

    def _fetch(self, name: str) -> Any:
        return self.expect_partial()._outcome.fetch(name)

    @property
    def restored(self) -> list[str]:
        return list(self._outcome.fetch("restored"))

    @property
    def missing(self) -> list[str]:
        """Live, but not in the checkpoint."""
        return list(self._fetch("missing"))

    @property
    def unused(self) -> list[str]:
        """In the checkpoint, but not live."""
        return list(self._fetch("unused"))

    @property
    def mismatched(self) -> list[str]:
        """In both, but of another kind, shape or dtype. `reasons` says which."""
        return list(self._fetch("mismatched"))

    @property
    def reasons(self) -> dict[str, str]:
        return dict(self._fetch("reasons"))

    @property
    def pending(self) -> list[str]:
        """Unused keys that a child gets when it is attached."""
        return list(self._fetch("pending"))

    @property
    def cast(self) -> list[str]:
        """Restored keys whose dtype was converted."""
        return list(self._outcome.fetch("cast"))

    @property
    def values(self) -> dict[str, Any]:
        """The plain values that were restored, by key."""
        return self._outcome.values

    def _assert(self, level: str) -> "Status":
        _native.call(
            "_assert_status", {"level": level}, subject=self.expect_partial()._outcome.handle
        )
        return self

    def assert_consumed(self) -> "Status":
        """Raises MismatchError if anything is missing, unused or mismatched."""
        return self._assert("consumed")

    def assert_existing_objects_matched(self) -> "Status":
        """Raises MismatchError if anything live was not restored."""
        return self._assert("existing")

    def assert_nontrivial_match(self) -> "Status":
        """Raises MismatchError if nothing was restored."""
        return self._assert("nontrivial")

    def expect_partial(self) -> "Status":
        """Silences the warning about skipped keys."""
        if self._warning is not None:
            self._warning.detach()
        return self

    def drop_pending(self) -> "Status":
        """Closes the checkpoint's files. Children attached from now on keep their own values."""
        _native.call("_drop_pending", subject=self._outcome.handle)
        self._outcome.changed()
        return self

    def __repr__(self) -> str:
        return str(self._fetch("table"))
