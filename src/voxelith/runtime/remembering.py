"""Small results that are kept on disk beside the plans, so that a later process need not open a model to learn them."""

import pickle
from collections.abc import Callable
from typing import TypeVar, cast

from voxelith.system.disk_cache import PLANS

_Value = TypeVar("_Value")


def remembered(name: str | None, compute: Callable[[], _Value]) -> _Value:
    """Return what `compute` gives. The name must say all that this depends on; without one, nothing is kept."""
    if name is None:
        return compute()
    if entry := PLANS.read(name):
        return cast(_Value, pickle.loads(entry))  # The cache is the user's own, and holds machine code too.
    PLANS.write(name, pickle.dumps(value := compute()))
    return value
