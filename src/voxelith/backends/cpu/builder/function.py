"""A kernel under construction: its arguments, its control flow and its text."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import TypeVar

import numpy as np

from voxelith.backends.common.expressions import register_dtype
from voxelith.backends.cpu.builder.conversions import element_type
from voxelith.backends.cpu.builder.pointers import Pointer
from voxelith.backends.cpu.builder.scalars import Condition, Index, Int, Register, Variable
from voxelith.backends.cpu.builder.vectors import Vector
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import FLOAT64, INT64, DType, Number

_V = TypeVar("_V", bound=Register)


class Builder:
    """Every vector has as many lanes as one register of `dtype`, which is the default for vectors and pointers."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.target, self.dtype = target, dtype
        self.lanes = target.lanes(dtype)
        self.scratch = Pointer(self, "ptr", "%scratch", dtype, dtype)
        self.arguments: dict[str, str] = {}
        self._numbers = count()
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}

    # Values

    def argument(self, name: str) -> Int:
        return Int(self, "i64", self._argument("i64", name))

    def pointer(self, name: str, stored: DType | None = None, loaded: DType | None = None) -> Pointer:
        return Pointer(self, "ptr", self._argument("ptr", name), self.dtype, self.dtype).to(stored, loaded)

    def number(self, name: str, dtype: DType) -> Vector:
        """An argument that was passed as a float, in every lane."""
        return self.vector(self.argument(name), INT64).bits(FLOAT64).astype(dtype)

    def argument_list(self, name: str, length: int) -> list[Int]:
        return [self.argument(f"{name}[{index}]") for index in range(length)]

    def index(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, "i64", str(value))

    def vector(self, value: Vector | Int | Number, dtype: DType | None = None) -> Vector:
        """A number in every lane. A vector stays as it is."""
        dtype = register_dtype(self.dtype if dtype is None else dtype)
        if isinstance(value, Vector):
            return value
        if isinstance(value, Int):
            return self.typed(self.broadcast(value), INT64).astype(dtype)
        text = "0x" + struct.pack(">d", dtype.type(value)).hex() if dtype.kind == "f" else int(value)
        return self.typed(self.literal(element_type(dtype), [text] * self.lanes), dtype)

    def lane_numbers(self, dtype: DType = INT64) -> Vector:
        return self.typed(self.iota(element_type(dtype)), dtype)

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
    def loop_while(self, condition: Callable[[], Condition]) -> Iterator[None]:
        """Emit a loop that evaluates the condition anew before each round."""
        top = self._label()
        self._jump(top)
        self._place(top)
        with self.when(condition(), then=top):
            yield

    def repeat(self, count: int, step: Callable[..., Sequence[Vector]], *state: Vector) -> list[Vector]:
        variables = list(map(Variable, state))
        with self.loop(count):
            for variable, value in zip(variables, step(*(v.value for v in variables)), strict=True):
                variable.value = value
        return [variable.value for variable in variables]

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
            lane = self.emit(Register, "i32", f"trunc {self.index(bound).max(0).min(self.lanes)} to i32")
            return self.emit(Condition, self.of("i1"), f"icmp slt {self.iota('i32')}, {self.broadcast(lane).name}")

        return below(stop) & ~below(first)

    def masks(self, first: Index, stop: Index) -> Iterator[Condition | None]:
        """As `mask`; where masks are slow, the loop's body is emitted once more, with None, for full vectors."""
        if self.target.cheap_masks:
            yield self.mask(first, stop)
            return
        for full in self.cases((self.index(first) < 1) & (self.index(stop) > self.lanes - 1)):
            yield None if full else self.mask(first, stop)

    def vectors(self, count: Index, start: Index = 0) -> Iterator[tuple[Int, Condition | None]]:
        """Emits a loop over the whole vectors from `start` up to `count`, and the body once more for a partial one."""
        rest = (self.index(count) - start) & (self.lanes - 1)
        with self.loop(start, count - rest, self.lanes) as index:
            yield index, None
        with self.when(rest > 0):
            yield count - rest, self.mask(0, rest)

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
            control = self.emit(Register, "i32", f"load i32, {saved}")
            self.write(f"store {self.emit(Register, 'i32', f'or {control}, {0x8040}')}, {flushing}")  # FTZ and DAZ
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

    def literal(self, element: str, values: Sequence[object]) -> Register:
        return Register(self, self.of(element), "<" + ", ".join(f"{element} {value}" for value in values) + ">")

    def iota(self, element: str) -> Register:
        return self.literal(element, range(self.lanes))

    def broadcast(self, scalar: Register) -> Register:
        vector = self.of(scalar.type)
        first = self.emit(Register, vector, f"insertelement {vector} poison, {scalar}, i32 0")
        return self.emit(Register, vector, f"shufflevector {first}, {vector} poison, {self.of('i32')} zeroinitializer")

    def allocate(self, llvm_type: str) -> Register:
        slot = Register(self, "ptr", f"%v{next(self._numbers)}")
        self._entry.append(f"{slot.name} = alloca {llvm_type}")
        return slot

    def write(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, kind: type[_V], llvm_type: str, instruction: str) -> _V:
        return kind(self, llvm_type, self.assign(instruction))

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.write(f"{name} = {instruction}")
        return name

    def typed(self, value: Register, dtype: DType) -> Vector:
        return Vector(self, value.type, value.name, dtype)

    def convert(self, instruction: str, value: Register, dtype: DType) -> Vector:
        vector = self.of(element_type(dtype))
        return self.typed(self.emit(Register, vector, f"{instruction} {value} to {vector}"), dtype)

    def intrinsic(self, kind: type[_V], llvm_type: str, name: str, *operands: Register) -> _V:
        return self.emit(kind, llvm_type, self._call(llvm_type, name, operands))

    def call(self, name: str, *operands: Register) -> None:
        self.write(self._call("void", name, operands))

    def _call(self, llvm_type: str, name: str, operands: Sequence[Register]) -> str:
        self._declarations[name] = f"declare {llvm_type} @llvm.{name}({', '.join(x.type for x in operands)})"
        return f"call {llvm_type} @llvm.{name}({', '.join(map(str, operands))})"

    def _argument(self, llvm_type: str, name: str) -> str:
        if name not in self.arguments:
            index = len(self.arguments)
            self.arguments[name] = f"%argument{index}"
            self._entry.append(f"%slot{index} = getelementptr i64, ptr %arguments, i64 {index}")
            self._entry.append(f"%argument{index} = load {llvm_type}, ptr %slot{index}, align 8")
        return self.arguments[name]

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _place(self, label: str) -> None:
        self.write(f"{label}:")

    def _jump(self, label: str) -> None:
        self.write(f"br label %{label}")
