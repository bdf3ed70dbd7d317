"""Live objects to a graph and back. What is done with the graph is decided in C++."""
