"""The interface between the MXNet reader and its converters, which register themselves with `reads`.

A node's attributes are strings. They are parsed, and never evaluated.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from voxelith.errors import ModelError
from voxelith.functional.values import Value

Converter: TypeAlias = Callable[["MxnetNode"], Value | Sequence[Value]]

CONVERTERS: dict[str, Converter] = {}

_REQUIRED: Any = object()
_UNSET_TEXTS = ("None", "()", "[]", "")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
# These steer MXNet's optimiser, devices or kernels, and change no result.
_IRRELEVANT_ATTRIBUTES = re.compile(
    r"__.*__|.*(lr_mult|wd_mult|ctx_group|mirror_stage|force_mirroring)|cudnn_.*|workspace|num_args"
)


def reads(*ops: str) -> Callable[[Converter], Converter]:
    """Register a function as the converter of these MXNet ops."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


class MxnetNode:
    """A node's inputs and attributes. It tracks which attributes were read, so that none is ignored silently."""

    def __init__(self, op: str, attributes: Mapping[str, str], inputs: Sequence[Value] = (), version: int = 0) -> None:
        """`version` is that of the MXNet that saved the file, as in 10901 for 1.9.1."""
        self.op, self.inputs, self.version = op, list(inputs), version
        self._attributes, self._unread = attributes, set(attributes)

    def operands(self, count: int) -> list[Any]:
        if len(self.inputs) != count:
            raise ModelError(f"it takes {count} input(s), not {len(self.inputs)}.")
        return self.inputs

    @property
    def x(self) -> Any:
        return self.operands(1)[0]

    def text(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._parse(name, default, str)

    def flag(self, name: str, default: Any = False) -> Any:
        return self._parse(name, default, lambda text: _FLAGS[text.lower()])

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._parse(name, default, float)

    def integer(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._parse(name, default, _integer)

    def integers(self, name: str, default: Any = _REQUIRED) -> Any:
        """Parse a tuple of integers, any of which may be None."""

        def parse(text: str) -> tuple[int | None, ...]:
            items = [item.strip() for item in text.strip("()[] ").removesuffix(",").split(",")]
            return tuple(None if item == "None" else _integer(item) for item in items)

        return self._parse(name, default, parse)

    def ignore(self, *names: str) -> None:
        self._unread.difference_update(names)

    def check_all_read(self) -> None:
        for name in sorted(self._unread):
            if not _IRRELEVANT_ATTRIBUTES.fullmatch(name) and (text := self._attributes[name]) not in (
                *_UNSET_TEXTS,
                "False",
            ):
                raise ModelError(f"Voxelith lacks its {name}={text[:80]}.")

    def _parse(self, name: str, default: Any, parse: Callable[[str], Any]) -> Any:
        self.ignore(name)
        if (text := self._attributes.get(name, "").strip()) in _UNSET_TEXTS:
            if default is _REQUIRED:
                raise ModelError(f"it lacks the attribute {name!r}.")
            return default
        try:
            return parse(text)
        except (KeyError, ValueError):
            raise ModelError(f"its {name} cannot be {text[:80]!r}.") from None


def _integer(text: str) -> int:
    return int(text.removesuffix("L"))  # Python 2 wrote an L after a long integer.
