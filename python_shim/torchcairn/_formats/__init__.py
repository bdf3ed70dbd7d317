"""The formats that need Python, because they are built on pickle or on NumPy."""
