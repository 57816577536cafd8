"""The part of a network that computes one value from stored ones, and which cells of everything a tile of it needs."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from voxelith.inference.tiling.network import Network
from voxelith.inference.tiling.rules import Cells, crop
from voxelith.ir import Node, Value
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box, shape_of, whole

Trace: TypeAlias = dict[tuple[Value, int], Cells]  # by a value and its axis


class Part:
    """The layers of one stage.

    `follows` says for each value which of the root's axes each of its own is cut with. The others are whole. So
    each of the root's axes can be traced by itself. A node's first output stands for all.
    """

    def __init__(self, network: Network, root: Value, stored: Collection[Value]) -> None:
        self.network, self.root, self.axes = network, root, sorted(network.spatial[root])
        nodes: set[Node] = set()
        leaves: dict[Value, None] = {}
        stack = [root]
        while stack:
            x = stack.pop()
            if not x.node or x in network.totalled or (x in stored and x is not root):
                leaves[x] = None
            elif x.node not in nodes:
                nodes.add(x.node)
                stack += x.node.inputs
        self.nodes = sorted(nodes, key=network.order.__getitem__)
        self.sources = [x for x in leaves if x not in network.constants]
        self.constants = [x for x in leaves if x in network.constants]
        self._firsts = {y: node.outputs[0] for node in self.nodes for y in node.outputs if y not in leaves}

        self.follows = {self.first(root): {axis: axis for axis in self.axes}}
        for node in reversed(self.nodes):
            rule, y = network.rules[node], node.outputs[0]
            own = self.follows[y] = {axis: leader for axis, leader in self.follows[y].items() if axis in rule.free}
            for x, links in zip(map(self.first, node.inputs), rule.links, strict=True):
                asked = {axis: own[link.axis] for axis, link in links.items() if link.axis in own}
                self.follows[x] = dict(asked.items() & self.follows.get(x, asked).items())
        self.follows |= {x: {} for x in self.constants}

    def first(self, value: Value) -> Value:
        return self._firsts.get(value, value)

    def trace(self, leader: int, starts: Array, stops: Array) -> Trace:
        """Return the ranges of each value that are computed or read for these ranges along one of the root's axes."""
        found: Trace = {}

        def ask(x: Value, axis: int, cells: Cells) -> None:
            if self.follows[x].get(axis) == leader:
                earlier = found.get((x, axis), cells)
                found[x, axis] = np.minimum(cells[0], earlier[0]), np.maximum(cells[1], earlier[1])

        ask(self.first(self.root), leader, (starts, stops))
        for node in reversed(self.nodes):
            for x, links in zip(node.inputs, self.network.rules[node].links, strict=True):
                for axis, link in links.items():
                    if cells := found.get((node.outputs[0], link.axis)):
                        ask(self.first(x), axis, link.cells(*cells))
        return found

    def box(self, value: Value, traces: Mapping[int, Trace], index: tuple[int, ...]) -> Box:
        """Return a value's box for the tile that has this index in the traces."""
        box, first = list(whole(value.shape)), self.first(value)
        for axis, leader in self.follows[first].items():
            box[axis] = range(*(int(ends[index[leader]]) for ends in traces[leader][first, axis]))
        return tuple(box)

    def build(self, traces: Mapping[int, Trace], index: tuple[int, ...], tile: Box) -> tuple[Value, list[Value]]:
        """Build a tile of the root. Return it with its new inputs: the sources' boxes, and then the constants."""
        leaves = [*self.sources, *self.constants]
        boxes = {x: self.box(x, traces, index) for x in leaves}
        new = {x: Value(None, TensorType(shape_of(boxes[x]), x.dtype)) for x in leaves}
        for node in self.nodes:
            rule, y = self.network.rules[node], node.outputs[0]
            box, asked = self.box(y, traces, index), [list(whole(x.shape)) for x in node.inputs]
            for cells, links in zip(asked, rule.links, strict=True):
                for axis, link in links.items():
                    if link.axis in self.follows[y]:
                        starts, stops = link.cells(np.array([box[link.axis].start]), np.array([box[link.axis].stop]))
                        cells[axis] = range(int(starts[0]), int(stops[0]))
            parts = list(map(tuple, asked))
            inputs = [crop(new[x], boxes[x], part) for x, part in zip(node.inputs, parts, strict=True)]
            for old, made in zip(node.outputs, rule.build(inputs, parts, box), strict=True):
                if old in self._firsts:
                    new[old], boxes[old] = made, self.box(old, traces, index)
        return crop(new[self.root], boxes[self.root], tile), [new[x] for x in leaves]
