"""In the source, so that a checkout runs without being installed."""

__version__ = "0.1.0"
