"""The lowest layer of the builder: the text of one LLVM function, and the named values in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, zip_longest
from typing import Self, TypeVar

from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import DType
from voxelith.shapes.rounding import even_share

_MOST_INTERLEAVED = 3  # More computations would not fit in the registers.


@dataclass(frozen=True, eq=False)
class Register:
    k: Emitter
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, instruction: str) -> Self:
        """Emit an instruction that gives another value of this type, and return that value."""
        return replace(self, name=self.k.assign(instruction))


_V = TypeVar("_V", bound=Register)


class Emitter:
    """Collects the instructions of a kernel. Every vector has as many lanes as one CPU register of `dtype` holds."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.target, self.dtype = target, dtype
        self.lanes = target.lanes(dtype)
        self.arguments: dict[str, str] = {}
        self._numbers = count()
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}

    def module(self) -> str:
        # Without "no-builtins", LLVM turns loops into calls of memset.
        attributes = 'nounwind "no-builtins"'
        head = f"define void @kernel(ptr noalias %arguments, ptr %scratch, ptr %next_task) {attributes} {{"
        return "\n".join([*self._declarations.values(), head, "entry:", *self._entry, *self._body, "ret void", "}"])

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

    def interleaved(self, computations: Sequence[Callable[[], _V]]) -> list[_V]:
        """Emit independent computations with their instructions in turn, a few at a time, and return their results.

        A core looks only so far ahead, so it would hardly overlap long runs of dependent arithmetic by itself.
        """
        body, results, runs = self._body, [], []
        for compute in computations:
            self._body = []
            results.append(compute())
            runs.append(self._body)
        self._body = body
        has_branches = any(line.endswith(":") for run in runs for line in run)
        together = 1 if has_branches else even_share(len(runs), _MOST_INTERLEAVED)
        for first in range(0, len(runs), together):
            body += filter(None, chain(*zip_longest(*runs[first : first + together])))
        return results

    def write(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, kind: type[_V], llvm_type: str, instruction: str) -> _V:
        return kind(self, llvm_type, self.assign(instruction))

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.write(f"{name} = {instruction}")
        return name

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
