"""The generated function that walks a plan's launches on many threads, and the Python that starts and watches it."""
