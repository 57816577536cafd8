"""Graphs that were pickled with release 0.1 name this package. The operators are in `functional`."""
