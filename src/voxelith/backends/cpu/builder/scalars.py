"""The second layer of the builder: conditions, 64-bit integers, variables, and the control flow that they steer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from voxelith.backends.cpu.builder.emitter import Emitter, Register

_V = TypeVar("_V", bound=Register)


class Condition(Register):
    """One truth value, or one for each lane: a mask."""

    k: ScalarBuilder

    def __and__(self, other: Condition) -> Condition:
        return self.k.emit(Condition, self.type, f"and {self}, {other.name}")

    def __or__(self, other: Condition) -> Condition:
        return self.k.emit(Condition, self.type, f"or {self}, {other.name}")

    def __invert__(self) -> Condition:
        return self.k.emit(Condition, self.type, f"icmp eq {self}, zeroinitializer")

    def select(self, then: _V, otherwise: _V) -> _V:
        return then.like(f"select {self}, {then}, {otherwise}, !unpredictable !{{}}")

    def as_int(self) -> Int:
        return self.select(self.k.index(1), self.k.index(0))

    def any(self) -> Condition:
        name = f"vector.reduce.or.v{self.k.lanes}i1"
        return self.k.intrinsic(Condition, "i1", name, self)

    def lanes(self) -> Condition:
        """Return a mask with this single truth value in every lane."""
        return Condition(self.k, self.k.of("i1"), self.k.broadcast(self).name)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's condition is not known while it is generated: use Builder.when")


class Int(Register):
    k: ScalarBuilder

    def _binary(self, instruction: str, other: Index) -> Int:
        return self.k.emit(Int, "i64", f"{instruction} {self}, {self.k.index(other).name}")

    def _compare(self, predicate: str, other: Index) -> Condition:
        return self.k.emit(Condition, "i1", f"icmp {predicate} {self}, {self.k.index(other).name}")

    def __add__(self, other: Index) -> Int:
        return self._binary("add", other)

    def __sub__(self, other: Index) -> Int:
        return self._binary("sub", other)

    def __rsub__(self, other: int) -> Int:
        return self.k.index(other) - self

    def __mul__(self, other: Index) -> Int:
        return self._binary("mul", other)

    def __and__(self, other: Index) -> Int:
        return self._binary("and", other)

    def __rshift__(self, places: Index) -> Int:
        return self._binary("lshr", places)

    def __floordiv__(self, other: Index) -> Int:
        """Divide numbers that are not negative. `%` has the same restriction."""
        return self._binary("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._binary("urem", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Index) -> Condition:
        return self._compare("slt", other)

    def __gt__(self, other: Index) -> Condition:
        return self._compare("sgt", other)

    def __le__(self, other: Index) -> Condition:
        return self._compare("sle", other)

    def equals(self, other: Index) -> Condition:
        return self._compare("eq", other)

    def within(self, size: Index) -> Condition:
        """Return the condition 0 <= self < size."""
        return self._compare("ult", size)

    def min(self, other: Index) -> Int:
        return self.k.intrinsic(Int, "i64", "smin.i64", self, self.k.index(other))

    def max(self, other: Index) -> Int:
        return self.k.intrinsic(Int, "i64", "smax.i64", self, self.k.index(other))

    def ceil_div(self, divisor: Index) -> Int:
        return (self + divisor - 1) // divisor

    def digits(self, *sizes: Index) -> list[Int]:
        """Return the indices, slowest first, of this position in an array of shape (anything, *sizes)."""
        rest, found = self, []
        for size in reversed(sizes):
            found.append(rest % size)
            rest //= size
        return [rest, *reversed(found)]


Index: TypeAlias = Int | int


class Variable(Generic[_V]):
    """A value that changes across iterations and branches. It lives in a register."""

    def __init__(self, initial: _V) -> None:
        self._like = initial
        self._slot = initial.k.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> _V:
        like = self._like
        return like.like(f"load {like.type}, {self._slot}")

    @value.setter
    def value(self, value: _V) -> None:
        value.k.write(f"store {value}, {self._slot}")


class ScalarBuilder(Emitter):
    """Adds integer arguments, loops and branches to the emitter."""

    def argument(self, name: str) -> Int:
        return Int(self, "i64", self._argument("i64", name))

    def argument_list(self, name: str, length: int) -> list[Int]:
        return [self.argument(f"{name}[{index}]") for index in range(length)]

    def index(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, "i64", str(value))

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Int]:
        """Emit a loop over `range(start, stop, step)`. The step must be positive."""
        start, stop = (0, start) if stop is None else (start, stop)
        counter = Variable(self.index(start))
        top = self._label()
        self._jump(top)
        self._place(top)
        index = counter.value
        with self.when(index < stop, then=top):
            yield index
            counter.value = index + step

    @contextmanager
    def loop_while(self, condition: Callable[[], Condition]) -> Iterator[None]:
        """Emit a loop that evaluates the condition anew before each round."""
        top = self._label()
        self._jump(top)
        self._place(top)
        with self.when(condition(), then=top):
            yield

    @contextmanager
    def loops(self, *counts: Index) -> Iterator[list[Int]]:
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(stop)) for stop in counts]

    @contextmanager
    def when(self, condition: Condition, then: str | None = None) -> Iterator[None]:
        body, end = self._label(), self._label()
        self.write(f"br {condition}, label %{body}, label %{end}")
        self._place(body)
        yield
        self._jump(then or end)
        self._place(end)

    def cases(self, condition: Condition) -> Iterator[bool]:
        """Emit the body of the caller's `for` twice: for when the condition holds, and for when it does not."""
        labels, end = (self._label(), self._label()), self._label()
        self.write(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, holds in zip(labels, (True, False), strict=True):
            self._place(label)
            yield holds
            self._jump(end)
        self._place(end)

    def keep_order(self) -> None:
        """Stop LLVM from starting later loads early, which would take more registers than there are."""
        self.write('fence syncscope("singlethread") seq_cst')

    @contextmanager
    def tasks(self) -> Iterator[Int]:
        """Emit the kernel's outer loop, in which threads take tasks. The argument "tasks" is their number."""
        top = self._label()
        self._jump(top)
        self._place(top)
        task = self.emit(Int, "i64", "atomicrmw add ptr %next_task, i64 1 monotonic")
        with self.when(task < self.argument("tasks"), then=top):
            yield task
        self.write("fence seq_cst")  # Streaming stores are weakly ordered.

    @contextmanager
    def denormals_flushed(self) -> Iterator[None]:
        """Flush float32 denormals to zero within the block, and then restore the caller's mode."""
        if self.dtype != np.float32:
            yield
        elif self.target.architecture == "aarch64":
            mode = self.intrinsic(Int, "i64", "aarch64.get.fpcr")
            self.call("aarch64.set.fpcr", self.emit(Int, "i64", f"or {mode}, {1 << 24}"))
            yield
            self.call("aarch64.set.fpcr", mode)
        else:
            saved, flushing = self.allocate("i32"), self.allocate("i32")
            self.call("x86.sse.stmxcsr", saved)
            control = self.emit(Register, "i32", f"load i32, {saved}")
            self.write(f"store {self.emit(Register, 'i32', f'or {control}, {0x8040}')}, {flushing}")  # FTZ and DAZ
            self.call("x86.sse.ldmxcsr", flushing)
            yield
            self.call("x86.sse.ldmxcsr", saved)
