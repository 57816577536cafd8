"""Estimates of a part's time and memory for every tile shape at once. Plans then check the memory of the chosen few.

Times are in cycles of one core. A size is a product of one length for each axis, so the estimates are outer products.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from voxelith.inference.tiling.limits import tile_lengths
from voxelith.inference.tiling.parts import Part, Trace
from voxelith.inference.tiling.totals import COMBINING_BYTES
from voxelith.ir import Node, Value
from voxelith.ops.conv import Conv
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.reduce import ArgMax
from voxelith.ops.slicing import Assemble, Slice
from voxelith.ops.views import Broadcast, Constant, Reshape, Transpose
from voxelith.shapes.dtypes import Array

VIEWS = (Reshape, Transpose, Slice, Broadcast, Constant)
LIGHT = (*VIEWS, Elementwise, Assemble)  # Mostly fused into their neighbours.

_MULTIPLY_ADDS_PER_CYCLE = 64
_WRITE_CYCLES, _LIGHT_CYCLES = 0.5, 0.1  # for a byte
_NODE_CYCLES = 4e5  # of building and starting a node, for each tile
_VECTOR, _WINOGRAD_TILE = 16, 4
_SAMPLES = 5
_SMALL_MULTIPLES = (0, 1, 1.25, 1.5, 2)  # of the least estimate


def nbytes(x: Value) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


@dataclass(frozen=True)
class Option:
    lengths: tuple[int, ...]  # of a tile, along every axis of the root
    cycles: float
    bytes: float


class Estimates:
    """`prices` are the cycles for each byte that is read of a source, or written of the root.

    `slots` gives the time that all workers spend on so many tiles, idle or not, in units of one tile's.
    """

    def __init__(
        self, part: Part, prices: Mapping[Value, float], multiples: Mapping[int, int], slots: Callable[[Array], Array]
    ) -> None:
        self._part, shape = part, part.root.shape
        self._lengths = {axis: np.array(tile_lengths(shape[axis], multiples.get(axis, 1))) for axis in part.axes}
        counts = {axis: -(-shape[axis] // lengths) for axis, lengths in self._lengths.items()}
        self._traces: dict[int, Trace] = {}
        for axis, lengths in self._lengths.items():
            starts = ((np.arange(_SAMPLES) + 0.5) / _SAMPLES * counts[axis][:, None]).astype(int) * lengths[:, None]
            self._traces[axis] = part.trace(axis, starts, np.minimum(starts + lengths[:, None], shape[axis]))

        tiles = math.prod(np.ix_(*(counts[axis].astype(float) for axis in part.axes)), start=np.ones(()))
        cycles = sum(node_cycles(node) * self._share(node.outputs[0], np.mean, node) for node in part.nodes)
        cycles += sum(prices[x] * nbytes(x) * self._share(x, np.mean) for x in part.sources)
        cycles += prices[part.root] * nbytes(part.root) / tiles + _NODE_CYCLES * (1 + len(part.nodes))
        self._cycles = cycles * slots(tiles)
        self._bytes = self._peak() + 0 * tiles
        for total in part.network.totals.get(part.root, ()):
            shares = math.prod(np.ix_(*(counts[axis] if axis in total.axes else [1] for axis in part.axes)))
            self._bytes = np.maximum(self._bytes, COMBINING_BYTES * math.prod(total.values[0].shape) * shares)

    def best(self, limit: float) -> Option:
        """The quickest within so many bytes, or else the smallest."""
        fits = self._bytes <= limit
        flat = np.argmin(np.where(fits, self._cycles, np.inf)) if fits.any() else self._smallest()
        at = np.unravel_index(flat, self._bytes.shape)
        chosen = {axis: int(lengths[i]) for (axis, lengths), i in zip(self._lengths.items(), at, strict=True)}
        lengths = tuple(chosen.get(axis, size) for axis, size in enumerate(self._part.root.shape))
        return Option(lengths, float(self._cycles[at]), float(self._bytes[at]))

    def small(self) -> list[Option]:
        """Any of these may prove the leanest: a tile's shape picks the kernels, and so how their weights are packed."""
        return list(dict.fromkeys(self.best(times * self._bytes.min()) for times in _SMALL_MULTIPLES))

    def _smallest(self) -> Any:
        return np.argmin(np.where(self._bytes <= 1.05 * self._bytes.min(), self._cycles, np.inf))

    def _share(self, value: Value, statistic: Callable[..., Array], rounded_for: Node | None = None) -> Any:
        """How much of a value one tile covers, for each tile shape."""
        part, first, share = self._part, self._part.first(value), 1.0
        for axis, leader in part.follows[first].items():
            starts, stops = self._traces[leader][first, axis]
            step = _granule(rounded_for, axis) if rounded_for else 1
            along = statistic(-((starts - stops) // step), axis=1) * step / value.shape[axis]
            share = share * along.reshape([-1 if other == leader else 1 for other in part.axes])
        return share

    def _peak(self) -> Any:
        part = self._part
        last = {x: node for node in part.nodes for x in node.inputs}
        live = peak = sum(nbytes(x) * self._share(x, np.max) for x in part.sources)
        sizes: dict[Value, Any] = {}
        for node in part.nodes:
            (y, *_), freed = node.outputs, [x for x in dict.fromkeys(node.inputs) if last[x] is node and x in sizes]
            is_head = [type(reader and reader.op) for reader in part.network.readers[y]] == [ArgMax]
            is_absent = (isinstance(node.op, VIEWS) and not freed) or (is_head and isinstance(node.op, Conv))
            if y is part.root or not is_absent:
                sizes[y] = nbytes(y) * self._share(y, np.max)
            during = live + sizes.get(y, 0)
            live = during - sum(sizes[x] for x in freed)
            peak = reduce(np.maximum, [peak, live if isinstance(node.op, LIGHT) else during])
        return np.maximum(peak, 1.0)


def node_cycles(node: Node) -> float:
    price = 0 if isinstance(node.op, VIEWS) else _LIGHT_CYCLES if isinstance(node.op, LIGHT) else _WRITE_CYCLES
    return node.op.multiply_adds(node) / _MULTIPLY_ADDS_PER_CYCLE + price * nbytes(node.outputs[0])


def _granule(node: Node, axis: int) -> int:
    """Kernels work in whole vectors along the width, and in whole tiles of each sub-grid along the other axes."""
    if axis == len(node.outputs[0].shape) - 1:
        return _VECTOR
    if isinstance(node.op, Conv) and axis > 1 and node.inputs[1].shape[axis] > 1:
        return _WINOGRAD_TILE * node.op.window.axis(axis - 2).dilation
    return 1
