"""Private names of other libraries, and patches to them. Each is looked up only when needed."""
