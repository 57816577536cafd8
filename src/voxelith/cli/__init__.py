"""The command line: arguments, progress and messages."""

from voxelith.cli.commands import app

__all__ = ["app"]
