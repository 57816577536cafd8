"""A value that is made when it is first needed."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Lazy(Generic[_Value]):
    """Plans hold their kernels and packed weights this way, so a plan that is only asked for its size costs little.

    It takes no lock, which a fork or an interrupt could leave held. Two threads may both make the value, and both then
    get the one that was finished first.
    """

    def __init__(self, make: Callable[[], _Value]) -> None:
        self._make = make
        self._made: list[_Value] = []

    @staticmethod
    def of(value: _Value) -> "Lazy[_Value]":
        lazy = Lazy(lambda: value)
        lazy.get()
        return lazy

    @property
    def is_made(self) -> bool:
        return bool(self._made)

    def get(self) -> _Value:
        if not self._made:
            self._made.append(self._make())
            del self._made[1:]
        return self._made[0]
