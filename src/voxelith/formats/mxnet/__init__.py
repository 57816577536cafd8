"""The reader for MXNet checkpoints: a graph, which MXNet calls a symbol, in JSON, and weights in a .params file."""
