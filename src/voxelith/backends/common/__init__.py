"""What the back ends share: tensors, steps, where values live, and the arithmetic of each element."""
