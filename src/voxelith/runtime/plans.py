"""The latest plans for one set of weights. What they pack is shared, and lives as long as a plan that uses it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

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

    def add(self, key: Hashable, make: Callable[[dict[Hashable, Any]], AnyPlan]) -> AnyPlan:
        plan = make(_Packed(self._packed))
        self._plans = dict([*list(self._plans.items())[1 - self._most :], (key, plan)])
        return plan


@dataclass
class _Entry:
    value: Any  # It may be None or a flag, to which no weak reference can point.


class _Packed(dict[Hashable, Any]):
    """One plan's entries. It takes those that it lacks from the other plans."""

    def __init__(self, shared: WeakValueDictionary[Hashable, _Entry]) -> None:
        self._shared, self._held = shared, list[_Entry]()

    def __contains__(self, key: Hashable) -> bool:
        return super().__contains__(key) or ((entry := self._shared.get(key)) is not None and self._hold(key, entry))

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._hold(key, self._shared.setdefault(key, _Entry(value)))

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _hold(self, key: Hashable, entry: _Entry) -> bool:
        self._held.append(entry)
        super().__setitem__(key, entry.value)
        return True
