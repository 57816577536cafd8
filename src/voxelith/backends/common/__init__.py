"""What the back ends share: how nodes are lowered, where values live, and the arithmetic of each element."""
