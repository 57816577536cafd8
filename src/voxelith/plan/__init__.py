"""A compiled graph as plain data, with the allocation of its memory, its listing and its form on disk."""
