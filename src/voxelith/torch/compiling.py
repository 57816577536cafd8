"""The back end for `torch.compile`. It partitions Dynamo's graph once for each set of input sizes, and runs that."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from voxelith import ir
from voxelith.arguments import ALGORITHMS, one_of
from voxelith.errors import ArgumentError
from voxelith.runtime.options import parse_precision
from voxelith.runtime.pool import MemoryPool
from voxelith.torch.coverage import IN_CAPTURED_GRAPH, OBSERVER, LeftOut
from voxelith.torch.examples import Examples, symbols
from voxelith.torch.partition import Partition
from voxelith.torch.preparing import separate_pieces
from voxelith.torch.region import Region

_MOST_SIZES = 32


def backend(
    module: fx.GraphModule, _: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile a graph for `torch.compile(model, backend="voxelith")`. The options are those of `accelerate`."""
    given = dict(options or {})
    algorithm = one_of("voxelith", "algorithm", given.pop("algorithm", "auto"), ALGORITHMS)
    precision = parse_precision("voxelith", given.pop("precision", "exact"))
    for name in given:
        raise ArgumentError(f"The back end voxelith has no option {name!r}.")
    separate_pieces(module)
    places = {symbol: (index, axis) for symbol, index, axis in symbols(module.graph)}
    # With gradients, all regions' memory is in use at once. Without, they can take turns.
    shared, pools = MemoryPool(), defaultdict[int, MemoryPool](MemoryPool)

    def make_region(number: int, graph: ir.Graph, orders: Sequence[Sequence[int]], updated: Sequence[int]) -> Region:
        return Region(graph, orders, updated, algorithm, precision, {False: shared, True: pools[number]})

    @lru_cache(_MOST_SIZES)
    def partition(*sizes: int) -> Partition:
        with torch._C.DisableTorchFunction():
            return Partition(module, Examples(module.graph, dict(zip(places, sizes, strict=True))), make_region)

    def run(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            LeftOut("The model", "", "Voxelith has no forward-mode derivatives")._warn()
            return module(*arguments)
        found = partition(*(arguments[i] if axis is None else arguments[i].shape[axis] for i, axis in places.values()))
        if observer := OBSERVER.get():
            observer._add(found.coverage)
        inside = IN_CAPTURED_GRAPH.set(True)
        try:
            return found.run(*arguments)
        finally:
            IN_CAPTURED_GRAPH.reset(inside)

    return run
