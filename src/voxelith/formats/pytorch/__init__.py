"""PyTorch's files. A checkpoint is read here as data. A program is opened by PyTorch itself."""
