"""The vector builder: the only module that writes LLVM IR. Kernels see loops, pointers, integers and vectors.

`with k.loop(n)` emits a loop, and Python's `for` unrolls one. Every integer is 64 bits wide. A kernel is

    void kernel(int64 *arguments, void *scratch, int64 *next_task)

and each thread that calls it takes tasks from the shared counter until none is left. It calls nothing outside itself.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from voxelith.cpu.targets import Target


@dataclass(frozen=True, eq=False)
class _Value:
    k: Builder
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


_V = TypeVar("_V", bound=_Value)


class Condition(_Value):
    """One truth value, or one for each lane: a mask."""

    def __and__(self, other: Condition) -> Condition:
        return self.k.emit(Condition, self.type, f"and {self}, {other.name}")

    def __or__(self, other: Condition) -> Condition:
        return self.k.emit(Condition, self.type, f"or {self}, {other.name}")

    def __invert__(self) -> Condition:
        return self.k.emit(Condition, self.type, f"icmp eq {self}, zeroinitializer")

    def select(self, then: _V, otherwise: _V) -> _V:
        return self.k.emit(type(then), then.type, f"select {self}, {then}, {otherwise}, !unpredictable !{{}}")

    def any(self) -> Condition:
        name = f"vector.reduce.or.v{self.k.lanes}i1"
        return self.k.intrinsic(Condition, "i1", name, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's condition is not known while it is generated: use Builder.when")


class Int(_Value):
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

    def __floordiv__(self, other: Index) -> Int:
        """Of numbers that are not negative, as is `%`."""
        return self._binary("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._binary("urem", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Index) -> Condition:
        return self._compare("slt", other)

    def __gt__(self, other: Index) -> Condition:
        return self._compare("sgt", other)

    def equals(self, other: Index) -> Condition:
        return self._compare("eq", other)

    def within(self, size: Index) -> Condition:
        """0 <= self < size"""
        return self._compare("ult", size)

    def min(self, other: Index) -> Int:
        return self.k.intrinsic(Int, "i64", "smin.i64", self, self.k.index(other))

    def max(self, other: Index) -> Int:
        return self.k.intrinsic(Int, "i64", "smax.i64", self, self.k.index(other))

    def ceil_div(self, divisor: Index) -> Int:
        return (self + divisor - 1) // divisor

    def digits(self, *sizes: Index) -> list[Int]:
        """The indices, slowest first, of this position in an array of shape (anything, *sizes)."""
        rest, found = self, []
        for size in reversed(sizes):
            found.append(rest % size)
            rest //= size
        return [rest, *reversed(found)]


Index: TypeAlias = Int | int


class Vector(_Value):
    def _binary(self, instruction: str, other: Vector | float) -> Vector:
        return self.k.emit(Vector, self.type, f"{instruction} {self}, {self.k.vector(other).name}")

    def _compare(self, predicate: str, other: Vector | float) -> Condition:
        return self.k.emit(Condition, self.k.of("i1"), f"fcmp {predicate} {self}, {self.k.vector(other).name}")

    def __add__(self, other: Vector | float) -> Vector:
        return self._binary("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._binary("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._binary("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._binary("fdiv", other)

    def __lt__(self, other: Vector | float) -> Condition:
        return self._compare("olt", other)

    def __gt__(self, other: Vector | float) -> Condition:
        return self._compare("ogt", other)

    def is_nan(self) -> Condition:
        return self._compare("uno", self)

    def fma(self, factor: Vector | float, addend: Vector | float) -> Vector:
        """self * factor + addend"""
        k = self.k
        return k.intrinsic(Vector, self.type, f"fmuladd.{k.suffix}", self, k.vector(factor), k.vector(addend))

    def shift_bits_left(self, places: int) -> Vector:
        k, integer = self.k, f"i{8 * self.k.dtype.itemsize}"
        bits = k.emit(_Value, k.of(integer), f"bitcast {self} to {k.of(integer)}")
        shifted = k.emit(_Value, bits.type, f"shl {bits}, {k.literal(integer, [places] * k.lanes).name}")
        return k.emit(Vector, self.type, f"bitcast {shifted} to {self.type}")

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """The given lanes of this vector followed by `other`."""
        return self.k.emit(Vector, self.type, f"shufflevector {self}, {other}, {self.k.literal('i32', lanes)}")


@dataclass(frozen=True, eq=False)
class Pointer(_Value):
    """Counts in elements. Lanes that a mask leaves out are never touched, and load as zero."""

    element: str = ""  # if not the kernel's float

    def __add__(self, offset: Index) -> Pointer:
        step = f"getelementptr {self.element or self.k.scalar}, {self}, {self.k.index(offset)}"
        return Pointer(self.k, "ptr", self.k.emit(_Value, "ptr", step).name, self.element)

    def to(self, dtype: np.dtype[Any] | type[np.integer[Any]]) -> Pointer:
        """The same address, holding integers."""
        return Pointer(self.k, "ptr", self.name, f"i{8 * np.dtype(dtype).itemsize}")

    def load(self, mask: Condition | None = None, step: Index = 1) -> Vector:
        k, vector = self.k, self.k.of(self.k.scalar)
        if isinstance(step, Int) or step != 1:
            name, source = f"masked.gather.{k.suffix}.v{k.lanes}p0", self._lanes(step)
        elif mask is not None:
            name, source = f"masked.load.{k.suffix}.p0", self
        else:
            return k.emit(Vector, vector, f"load {vector}, {self}, align {k.dtype.itemsize}")
        return k.intrinsic(Vector, vector, name, source, self._alignment(), self._or_all(mask), k.vector(0))

    def store(self, vector: Vector, mask: Condition | None = None, step: Index = 1) -> None:
        """Through a pointer to integers, this stores whole numbers that are not negative."""
        k, suffix = self.k, self.k.suffix
        value: _Value = vector
        if self.element:
            suffix = f"v{k.lanes}{self.element}"
            value = k.emit(_Value, k.of(self.element), f"fptoui {vector} to {k.of(self.element)}")
        if isinstance(step, Int) or step != 1:
            k.call(
                f"masked.scatter.{suffix}.v{k.lanes}p0", value, self._lanes(step), self._alignment(), self._or_all(mask)
            )
        elif mask is not None:
            k.call(f"masked.store.{suffix}.p0", value, self, self._alignment(), mask)
        else:
            k.write(f"store {value}, {self}, align {self._alignment().name}")

    def stream(self, vector: Vector) -> None:
        """Store past the caches. The address must be a multiple of the vector's size."""
        self.k.write(f"store {vector}, {self}, align {self.k.target.vector_bytes}, !nontemporal !{{i32 1}}")

    def splat(self) -> Vector:
        k = self.k
        return k.broadcast(Vector, k.emit(_Value, k.scalar, f"load {k.scalar}, {self}, align {k.dtype.itemsize}"))

    def prefetch(self, level: int) -> None:
        """Ask for this line in the cache of this level. Any address will do."""
        read, locality, data = (_Value(self.k, "i32", str(flag)) for flag in (0, 4 - level, 1))
        self.k.call("prefetch.p0", self, read, locality, data)

    def __getitem__(self, index: Index) -> Int:
        return self.k.emit(Int, "i64", f"load i64, {self.to(np.int64) + index}, align 8")

    def __setitem__(self, index: Index, value: Index) -> None:
        self.k.write(f"store {self.k.index(value)}, {self.to(np.int64) + index}, align 8")

    def _lanes(self, step: Index) -> _Value:
        k = self.k
        offsets = k.emit(_Value, k.of("i64"), f"mul {k.broadcast(_Value, k.index(step))}, {k.iota('i64').name}")
        return k.emit(_Value, k.of("ptr"), f"getelementptr {self.element or k.scalar}, {self}, {offsets}")

    def _alignment(self) -> _Value:
        return _Value(self.k, "i32", "1" if self.element else str(self.k.dtype.itemsize))

    def _or_all(self, mask: Condition | None) -> _Value:
        return self.k.literal("i1", [1] * self.k.lanes) if mask is None else mask


class Variable(Generic[_V]):
    """A value that changes across iterations and branches. It lives in a register."""

    def __init__(self, initial: _V) -> None:
        self._like = initial
        self._slot = initial.k.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> _V:
        like = self._like
        return like.k.emit(type(like), like.type, f"load {like.type}, {self._slot}")

    @value.setter
    def value(self, value: _V) -> None:
        value.k.write(f"store {value}, {self._slot}")


class Builder:
    def __init__(self, target: Target, dtype: np.dtype[Any]) -> None:
        self.target, self.dtype = target, dtype
        self.lanes = target.lanes(dtype)
        self.scalar = {4: "float", 8: "double"}[dtype.itemsize]
        self.suffix = f"v{self.lanes}f{8 * dtype.itemsize}"
        self.scratch = Pointer(self, "ptr", "%scratch")
        self.arguments: dict[str, _Value] = {}
        self._numbers = count()
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}

    # Values

    def argument(self, name: str) -> Int:
        return self._argument(Int, "i64", name)

    def pointer(self, name: str) -> Pointer:
        return self._argument(Pointer, "ptr", name)

    def argument_list(self, name: str, length: int) -> list[Int]:
        return [self.argument(f"{name}[{index}]") for index in range(length)]

    def index(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, "i64", str(value))

    def vector(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        bits = "0x" + struct.pack(">d", self.dtype.type(value)).hex()
        return Vector(self, self.of(self.scalar), self.literal(self.scalar, [bits] * self.lanes).name)

    # Control

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Int]:
        """As `range`, with a positive step."""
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
        """Emits the loop's body twice: for when the condition holds, and for when it does not."""
        labels, end = (self._label(), self._label()), self._label()
        self.write(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, holds in zip(labels, (True, False), strict=True):
            self._place(label)
            yield holds
            self._jump(end)
        self._place(end)

    def keep_order(self) -> None:
        """Stops LLVM from starting later loads early, which would take more registers than there are."""
        self.write('fence syncscope("singlethread") seq_cst')

    def mask(self, first: Index, stop: Index) -> Condition:
        """The lanes from `first` up to `stop`, either of which may lie outside the vector."""

        def below(bound: Index) -> Condition:
            lane = self.emit(_Value, "i32", f"trunc {self.index(bound).max(0).min(self.lanes)} to i32")
            return self.emit(
                Condition, self.of("i1"), f"icmp slt {self.iota('i32')}, {self.broadcast(_Value, lane).name}"
            )

        return below(stop) & ~below(first)

    def masks(self, first: Index, stop: Index) -> Iterator[Condition | None]:
        """As `mask`; where masks are slow, the loop's body is emitted once more, with None, for full vectors."""
        if self.target.cheap_masks:
            yield self.mask(first, stop)
            return
        for full in self.cases((self.index(first) < 1) & (self.index(stop) > self.lanes - 1)):
            yield None if full else self.mask(first, stop)

    @contextmanager
    def tasks(self) -> Iterator[Int]:
        """The kernel's outer loop, shared among threads. The argument "tasks" says how many there are."""
        top = self._label()
        self._jump(top)
        self._place(top)
        task = self.emit(Int, "i64", "atomicrmw add ptr %next_task, i64 1 monotonic")
        with self.when(task < self.argument("tasks"), then=top):
            yield task
        self.write("fence seq_cst")  # Streaming stores are weakly ordered.

    @contextmanager
    def denormals_flushed(self) -> Iterator[None]:
        """Flushes float32 denormals to zero, and restores the caller's mode."""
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
            control = self.emit(_Value, "i32", f"load i32, {saved}")
            self.write(f"store {self.emit(_Value, 'i32', f'or {control}, {0x8040}')}, {flushing}")  # FTZ and DAZ
            self.call("x86.sse.ldmxcsr", flushing)
            yield
            self.call("x86.sse.ldmxcsr", saved)

    def module(self) -> str:
        # Without these attributes LLVM turns loops into calls of memset, and probes large frames through a call.
        attributes = 'nounwind "no-builtins" "no-stack-arg-probe"'
        head = f"define void @kernel(ptr noalias %arguments, ptr %scratch, ptr %next_task) {attributes} {{"
        return "\n".join([*self._declarations.values(), head, "entry:", *self._entry, *self._body, "ret void", "}"])

    # Text, for the value classes above

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def literal(self, element: str, values: Sequence[object]) -> _Value:
        return _Value(self, self.of(element), "<" + ", ".join(f"{element} {value}" for value in values) + ">")

    def iota(self, element: str) -> _Value:
        return self.literal(element, range(self.lanes))

    def broadcast(self, kind: type[_V], scalar: _Value) -> _V:
        vector = self.of(scalar.type)
        first = self.emit(_Value, vector, f"insertelement {vector} poison, {scalar}, i32 0")
        return self.emit(kind, vector, f"shufflevector {first}, {vector} poison, {self.of('i32')} zeroinitializer")

    def allocate(self, llvm_type: str) -> _Value:
        slot = _Value(self, "ptr", f"%v{next(self._numbers)}")
        self._entry.append(f"{slot.name} = alloca {llvm_type}")
        return slot

    def write(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, kind: type[_V], llvm_type: str, instruction: str) -> _V:
        value = kind(self, llvm_type, f"%v{next(self._numbers)}")
        self.write(f"{value.name} = {instruction}")
        return value

    def intrinsic(self, kind: type[_V], llvm_type: str, name: str, *operands: _Value) -> _V:
        return self.emit(kind, llvm_type, self._call(llvm_type, name, operands))

    def call(self, name: str, *operands: _Value) -> None:
        self.write(self._call("void", name, operands))

    def _call(self, llvm_type: str, name: str, operands: Sequence[_Value]) -> str:
        self._declarations[name] = f"declare {llvm_type} @llvm.{name}({', '.join(x.type for x in operands)})"
        return f"call {llvm_type} @llvm.{name}({', '.join(map(str, operands))})"

    def _argument(self, kind: type[_V], llvm_type: str, name: str) -> _V:
        if name not in self.arguments:
            index = len(self.arguments)
            self.arguments[name] = kind(self, llvm_type, f"%argument{index}")
            self._entry.append(f"%slot{index} = getelementptr i64, ptr %arguments, i64 {index}")
            self._entry.append(f"%argument{index} = load {llvm_type}, ptr %slot{index}, align 8")
        return kind(self, llvm_type, self.arguments[name].name)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _place(self, label: str) -> None:
        self.write(f"{label}:")

    def _jump(self, label: str) -> None:
        self.write(f"br label %{label}")
