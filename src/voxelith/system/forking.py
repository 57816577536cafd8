"""Threads do not survive a fork, so a lock that one of them held would stay held in the child for ever."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from threading import Lock, RLock


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def hold_across_forks(lock: AbstractContextManager[object]) -> None:
    """Make every fork wait for a lock, which guards state that a child cannot use half changed."""

    def release() -> None:
        lock.__exit__(None, None, None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def freed_by_forks() -> AbstractContextManager[object]:
    """Return a lock that a fork's child finds free, for work that it can simply begin again."""
    lock = Lock()
    # As the standard library does. A lock that is just changing hands does not show as locked.
    after_fork(lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


def _free_properties() -> None:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("voxelith.") and module]
    for kind in {item for module in modules for item in vars(module).values() if isinstance(item, type)}:
        for member in vars(kind).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = RLock()


if sys.version_info < (3, 12):  # There, a cached property computes under one lock for all instances.
    after_fork(_free_properties)
