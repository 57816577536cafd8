"""Threads do not survive a fork, so a lock that one of them held would stay held in the child for ever."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from threading import Lock, RLock, get_ident
from types import ModuleType


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def hold_across_forks(lock: AbstractContextManager[object]) -> None:
    """Make every fork wait for a lock, which guards state that a child cannot use half changed."""

    def release() -> None:
        lock.__exit__(None, None, None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def freed_by_forks(kind: Callable[[], AbstractContextManager[object]] = Lock) -> AbstractContextManager[object]:
    """Return a lock that a fork's child finds free, for work that it can simply begin again."""
    lock = kind()
    # As the standard library does. A lock that is just changing hands does not show as locked.
    after_fork(lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


def _free_properties() -> None:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("voxelith.") and module]
    for kind in {item for module in modules for item in vars(module).values() if isinstance(item, type)}:
        for member in vars(kind).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = RLock()


def _forget_unfinished_imports() -> None:
    """Let a child start over with the modules that other threads were importing, as it would after an exception.

    Voxelith imports its parts when they are first needed, so a thread that only runs a network may be importing.
    """
    locks = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    own = {name for name, lock in locks.copy().items() if getattr(lock(), "owner", None) == get_ident()}
    for name in locks.keys() - own:
        del locks[name]
    for name, module in sys.modules.copy().items():
        if name not in own and type(module) is ModuleType and getattr(module.__spec__, "_initializing", False):
            del sys.modules[name]


after_fork(_forget_unfinished_imports)
if sys.version_info < (3, 12):  # There, a cached property computes under one lock for all instances.
    after_fork(_free_properties)
