"""Reads a pickle as data, without importing or calling anything that it names.

A pickle is a program for a stack machine. Python's own machine runs the functions that the program names, and even a
restricted one allocates, hashes and sets attributes as it is told. This one builds only numbers, text, lists, tuples
and dicts. A name, a call and a persistent reference each become a record of what was asked, which does nothing.

Each instruction takes constant time and memory, apart from the items that it consumes, and nothing recurses.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

from voxelith.errors import ModelError

_MOST_INSTRUCTIONS = 4_000_000  # A checkpoint with the log of a thousand epochs has about 100,000.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True, eq=False)
class Name:
    """A function or a class that the pickle names, such as "torch.FloatStorage"."""

    text: str


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """An object that the pickle would have made. Any state or items that it would have been given are dropped."""

    function: str
    arguments: Any


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """Stands for data outside the pickle."""

    key: Any


def unpickle(program: bytes) -> Any:
    """Return what a pickle holds. A set becomes a list, and a dict keeps only the entries whose keys are text."""
    machine = _Machine()
    try:
        for count, (instruction, argument, _) in enumerate(pickletools.genops(program)):
            if count == _MOST_INSTRUCTIONS:
                raise ModelError(f"its pickle has more than {_MOST_INSTRUCTIONS:,} instructions.")
            machine.step(instruction.name, argument)
        return machine.stack.pop()
    except (LookupError, ValueError, OverflowError) as error:
        raise ModelError("its pickle is damaged.") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[str, Any] = {}  # The keys are text, since numbers could be chosen to share a hash.

    def step(self, name: str, argument: Any) -> None:
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[str(len(self._memo) if argument is None else argument)] = self.stack[-1]
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                if isinstance(self.stack[-1], list):
                    self.stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                if isinstance(self.stack[-1], dict):
                    self.stack[-1] |= _entries(items)
            case "POP" | "BUILD":
                self.stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(name, argument)  # It may change which list is the stack.
                self.stack.append(value)

    def _value(self, name: str, argument: Any) -> Any:
        """Return what an instruction pushes."""
        if name in _LITERALS:
            return argument
        if name in _TUPLES:
            return tuple(self._pop(_TUPLES[name]))
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[str(argument)]
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "DICT":
                return _entries(self._pop_to_mark())
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return Name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Name(".".join(word[:200] if isinstance(word, str) else "?" for word in self._pop(2)))
            case "BINPERSID":
                return Reference(self.stack.pop())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if name == "NEWOBJ_EX" else 2)
                text = function.text if isinstance(function, Name) else "?"
                return {} if text == "collections.OrderedDict" else Call(text, arguments)
        raise ModelError(f"its pickle has the instruction {name}, which PyTorch does not write.")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items


def _entries(items: list[Any]) -> dict[str, Any]:
    return {key: value for key, value in zip(items[::2], items[1::2], strict=True) if isinstance(key, str)}
