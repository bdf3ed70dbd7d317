"""The public functions and classes."""

from torchcairn._state import kinds  # noqa: F401 - Importing them registers them.
