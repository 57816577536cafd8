"""All that differs between operating systems: threads, memory, limits, files, locks and signals."""
