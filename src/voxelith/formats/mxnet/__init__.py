"""MXNet checkpoints: a symbol in JSON, and its arrays in a .params file."""
