"""The native library, and how to call it."""
