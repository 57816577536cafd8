"""The operators. Given arrays they compute; given graph values they extend the graph."""
