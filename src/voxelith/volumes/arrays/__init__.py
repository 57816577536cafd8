"""Arrays that need not fit in memory, and the boxes in which they are touched."""
