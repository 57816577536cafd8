"""Reductions and softmax."""

from collections.abc import Callable, Collection, Sequence

from voxelith.backends.common.functions import exp_of_negative
from voxelith.backends.common.reducers import Reducer
from voxelith.backends.common.softmax import largest_term, log_of_total, other_term, total_reducer
from voxelith.backends.cuda.boxes import Place
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.sweep import Sweep
from voxelith.backends.cuda.tiles import GpuTile
from voxelith.ops.classes import Softmax
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import arithmetic


def add_reduction(
    builder: PlanBuilder,
    reducer: Reducer,
    x: Tensor,
    axes: Collection[int],
    y: Tensor | None,
    found: Tensor | None = None,
    divisor: int = 1,
) -> None:
    """Add a reduction, whose result goes to `y` and whose position goes to `found`, where those are given.

    Both have x's axes, the reduced ones at size 1.
    """
    results = {name: tensor for name, tensor in (("y", y), ("found", found)) if tensor}
    where = {"position": positions(x.shape, axes)} if reducer.positions else {}

    def finish(sweep: Sweep, state: Sequence[GpuTile]) -> None:
        state = state if divisor == 1 else [state[0] / sweep.k.scalar(divisor, reducer.dtype)]
        sweep.stores(dict(zip(("y", "found"), reducer.finish(state), strict=False)))

    def term(at: Place) -> list[GpuTile]:
        position = [first.k.index(at.offset(first["position"])).to(reducer.positions)] if reducer.positions else []
        return [reducer.as_term(at.load(first["x"])), *position]

    with Sweep(builder, reducer.kind, {"x": x} | where | results, axes, may_split=True) as first:
        state = first.reduce(reducer, term)
        if first.shares == 1:
            return finish(first, state)
        shares = dict(zip(("x", "position"), map(first.store_share, state), strict=False))
    with Sweep(builder, reducer.kind, shares | {name: first.per_line(name) for name in results}, [0]) as second:
        finish(second, second.reduce(reducer, lambda at: list(second.loads(at, *shares).values())))


def add_softmax(builder: PlanBuilder, op: Softmax, x: Tensor, y: Tensor) -> None:
    dtype, axis = arithmetic(y.dtype), op.axis % len(x.shape)
    total = total_reducer(dtype, x.shape[axis])
    with Sweep(builder, op.name, {"x": x, "y": y}, [axis]) as sweep:
        (largest,) = sweep.reduce(Reducer("max", dtype), lambda at: [at.load(sweep["x"]).astype(dtype)])

        def below(at: Place) -> GpuTile:
            return at.load(sweep["x"]).astype(dtype) - largest

        def summed(term: Callable[[GpuTile], GpuTile]) -> GpuTile:
            return sweep.reduce(total, lambda at: [term(below(at)).astype(total.dtype)])[0]

        if op.log:
            factor = log_of_total(summed(largest_term) - 1 + summed(other_term)).astype(dtype)
        else:
            factor = (1 / summed(exp_of_negative)).astype(dtype)
        for at in sweep.elements():
            at.store(sweep["y"], below(at) - factor if op.log else exp_of_negative(below(at)) * factor)
