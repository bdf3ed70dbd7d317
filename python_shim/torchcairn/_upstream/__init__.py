"""Private names of other libraries, and patches to them. Each module is loaded when needed."""
