"""Einstein summation, which becomes sums, transposes and matrix products, from left to right."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from voxelith.errors import ModelError
from voxelith.formats.values import as_sizes, rank, shape_of
from voxelith.functional import convolution, moving, reductions
from voxelith.functional.values import Value, build
from voxelith.functional.widening import in_float32
from voxelith.ops.views import Broadcast, Reshape

_Label: TypeAlias = str | int  # a letter, or the place of an axis in an ellipsis, from -1 backwards
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    """An operand or a partial result, with a label for each axis."""

    x: Any
    labels: Sequence[_Label]

    def summed_to(self, kept: Collection[_Label]) -> "_Labelled":
        """Sum over every axis whose label is not kept."""
        summed = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(reductions.sum(self.x, summed), [n for n in self.labels if n in kept]) if summed else self

    def ordered(self, labels: Sequence[_Label]) -> Any:
        return self.x if labels == self.labels else moving.transpose(self.x, list(map(self.labels.index, labels)))

    def sizes(self, *groups: Sequence[_Label]) -> list[Any]:
        """Return the product of the sizes in each group of labels."""
        parts = ([shape_of(self.x)[self.labels.index(label)] for label in group] for group in groups)
        return [as_sizes(math.prod(part[1:], start=part[0]))[0] if part else 1 for part in parts]

    def broadcast_with(self, other: "_Labelled", labels: Collection[_Label]) -> "_Labelled":
        """Broadcast these axes to the other's sizes. Once they are merged, only their product could be checked."""
        shape = [1] * len(self.labels)
        for label in labels:
            axis = self.labels.index(label)
            own, theirs = self.x.shape[axis], other.x.shape[other.labels.index(label)]
            if own is None or own != theirs:
                (shape[axis],) = other.sizes([label])
        return (
            self
            if set(shape) <= {1}
            else _Labelled(build(Broadcast(tuple(shape), both_ways=True), x=self.x), self.labels)
        )

    def as_matrices(self, batch: Sequence[_Label], rows: Sequence[_Label], columns: Sequence[_Label]) -> Any:
        x = self.ordered([*batch, *rows, *columns])
        if len(rows) == len(columns) == 1:
            return x
        return build(Reshape((*[None] * len(batch), *self.sizes(rows, columns))), x=x)


def einsum(equation: str, inputs: Sequence[Value]) -> Any:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(inputs):
        raise ModelError(f"its equation has {len(texts)} terms, for {len(inputs)} inputs.")
    terms = [_Labelled(x, _labels(text, rank(x))) for x, text in zip(inputs, texts, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(n for n, count in counts.items() if isinstance(n, str) and count == 1))
    result = _labels(right, len(right.replace(".", "")) + sum(isinstance(label, int) for label in counts))
    if missing := [label for label in result if label not in counts]:
        raise ModelError(f"its result has the axis {missing[0]!r}, which no input has.")

    def product(*operands: Value) -> Any:
        total, *rest = (term._replace(x=x) for term, x in zip(terms, operands, strict=True))
        while rest:
            term, *rest = rest
            total = _contract(total, term, {*result, *(label for later in rest for label in later.labels)})
        return total.summed_to(result).ordered(result)

    # A single sum or matrix product rounds only once as it is, and is quicker on halves.
    sums_first = any(count == 1 and label not in result for label, count in counts.items())
    return in_float32(product, inputs) if len(terms) + sums_first > 2 else product(*inputs)


def _labels(text: str, axes: int) -> list[_Label]:
    if not (match := _TERM.fullmatch(text)):
        raise ModelError(f"its equation has the term {text!r}, which is not letters around an ellipsis.")
    before, ellipsis, after = match.groups()
    if (spanned := axes - len(before + after)) < 0 or (spanned and not ellipsis):
        raise ModelError(f"the term {text!r} of its equation does not fit {axes} axes.")
    if len(set(before + after)) < len(before + after):
        raise ModelError(f"the term {text!r} of its equation repeats a letter, and Voxelith takes no diagonals.")
    return [*before, *range(-spanned, 0), *after]


def _contract(a: _Labelled, b: _Labelled, kept: Collection[_Label]) -> _Labelled:
    """Multiply two operands by one batched matrix product, and sum over the labels that are not kept."""
    a, b = a.summed_to([*kept, *b.labels]), b.summed_to([*kept, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [n for n in shared if n in kept], [n for n in shared if n not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    a, b = a.broadcast_with(b, inner), b.broadcast_with(a, inner)
    y = convolution.matmul(a.as_matrices(batch, rows, inner), b.as_matrices(batch, inner, columns))
    if not len(rows) == len(columns) == 1:
        sizes = [*a.sizes(*zip(rows)), *b.sizes(*zip(columns))]
        y = build(Reshape((*[None] * len(batch), *sizes)), x=y)
    return _Labelled(y, [*batch, *rows, *columns])
