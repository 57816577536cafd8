"""The latest plans for one set of weights. What they pack is shared, and lives as long as a plan that uses it."""

from collections.abc import Callable, Hashable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from voxelith.backends.common.constants import Packed
from voxelith.runtime.devices import AnyPlan


class Plans:
    """It needs no lock: two threads may make the same plan, and either will do."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._plans: dict[Hashable, AnyPlan] = {}
        self._packed: WeakValueDictionary[Hashable, _Entry] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, key: Hashable) -> AnyPlan | None:
        return self._plans.get(key)

    def add(self, key: Hashable, make: Callable[[Packed], AnyPlan]) -> AnyPlan:
        plan = make(_Shared(self._packed))
        self._plans = dict([*list(self._plans.items())[1 - self._most :], (key, plan)])
        return plan


@dataclass
class _Entry:
    value: Any  # It may be None or a flag, to which no weak reference can point.


class _Shared(MutableMapping[Hashable, Any]):
    """One plan's entries. It takes those that it lacks from the other plans, and the first value for a key stands."""

    def __init__(self, shared: WeakValueDictionary[Hashable, _Entry]) -> None:
        self._shared, self._held = shared, dict[Hashable, _Entry]()

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self._held:
            self._held[key] = self._shared[key]
        return self._held[key].value

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._held[key] = self._shared.setdefault(key, _Entry(value))

    def __delitem__(self, key: Hashable) -> None:
        del self._held[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)
