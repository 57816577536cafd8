"""The operators' public functions. Given arrays they compute a result, and given graph values they extend the graph."""
