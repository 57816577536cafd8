"""The one way from a graph to a plan: for inference, gradients, tiles and the PyTorch bridge, on the CPU and a GPU."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from blake3 import blake3

from voxelith import passes
from voxelith.backends.cpu import jit
from voxelith.backends.cuda import open_gpu
from voxelith.errors import OutOfMemoryError
from voxelith.ir import Graph
from voxelith.passes.verification import run_passes
from voxelith.plan.allocation import ResultRegions
from voxelith.plan.building import SharedConstants
from voxelith.plan.data import Plan
from voxelith.plan.keys import spelled
from voxelith.plan.tensor import Tensor
from voxelith.runtime.cpu_runner import SMALL_CYCLES
from voxelith.runtime.options import CompileOptions
from voxelith.system.thread_pool import map_in_parallel

if TYPE_CHECKING:
    from voxelith.backends.common.lowering import Lowering

_FEW_RESULTS = 2  # Many, such as gradients, tend to outlive the next run, and would each hold a grown region.
_LEAST_STORED_NODES = 16  # A smaller graph is compiled about as soon as its plan is read.
_digests: WeakKeyDictionary[Tensor, bytes] = WeakKeyDictionary()  # of the constants that cannot change


@dataclass(frozen=True)
class PlanRequest:
    """A graph whose types are all known, and a tensor for each of its inputs.

    The inputs that are not constants are the arguments of a run. An `out` for the first result is one more argument.
    The first `leading` results are whole before any other is begun, and if it `pauses`, a run stops there.
    """

    graph: Graph
    inputs: Sequence[Tensor]
    options: CompileOptions
    out: Tensor | None = None
    leading: int = 1
    pauses: bool = False

    def key(self) -> Hashable:
        """Return a key that is equal for requests with the same plan, and that holds only in this process."""
        return self._structure(), *(x for x in self.inputs if x.is_constant)

    def name(self) -> str | None:
        """Return a name for the plan on disk, which covers the constants' values; or None if it is not worth one."""
        if len(self.graph.nodes) < _LEAST_STORED_NODES:
            return None
        layers = [node.name for node in self.graph.nodes]
        firsts: dict[Tensor, int] = {}  # Inputs that are one tensor share a buffer, unlike those that are only equal.
        ties = [firsts.setdefault(x, index) for index, x in enumerate(self.inputs)]
        digest = blake3(ascii((spelled(self._structure()), layers, ties)).encode())
        constants = [x for x in self.inputs if x.is_constant]
        digest.update(b"".join(map_in_parallel(_digest, constants, self.options.threads)))
        return digest.hexdigest()

    def frozen_constants(self) -> dict[str, Tensor]:
        """Return the constants that cannot change, by the checksums that `name` has taken."""
        return {_digests[x].hex(): x for x in self.inputs if x in _digests}

    def _structure(self) -> Hashable:
        layouts = tuple(x and (x.strides, x.aligned, x.is_constant) for x in (*self.inputs, self.out))
        return self.graph.structure(), layouts, self.options, self.leading, self.pauses


def _digest(constant: Tensor) -> bytes:
    array = constant.within()
    digest = _digests.get(constant) or blake3(array.ravel().view(np.uint8).data).digest()
    if array.flags.owndata and not array.flags.writeable:
        _digests[constant] = digest
    return digest


def compile_plan(request: PlanRequest, shared: SharedConstants) -> Plan:
    """Return the request's plan. Its kernels are compiled, and its weights packed, only when it first runs."""
    options, given = request.options, [request.out] if request.out else []
    # Each back end's generators take a while to import.
    if options.gpu is None:
        from voxelith.backends.cpu.lowering import CpuLowering

        lowering: Lowering[Any] = CpuLowering(
            jit.host_target(),
            options.threads,
            options.algorithm,
            shared,
            is_half=options.precision == "half",
            is_lean=options.is_lean,
            pauses=request.pauses,
        )
    else:
        from voxelith.backends.cuda.lowering import CudaLowering

        lowering = CudaLowering(open_gpu(options.gpu).shared_bytes, options.algorithm, shared)
    results = [Tensor.dense(y.shape, y.dtype) for y in request.graph.outputs[len(given) :]]
    try:
        graph = run_passes(request.graph, [passes.expand])
        constants = {x for x, tensor in zip(graph.inputs, request.inputs, strict=True) if tensor.is_constant}
        fused = passes.fuse(graph, lowering.fusion_rules, request.leading, constants)
        lowering.lower(fused, request.inputs, [*given, *results])
    except MemoryError as error:
        raise OutOfMemoryError(f"The system refused the memory for a plan's tables: {error}") from error

    policy = ResultRegions.WHAT_FITS
    if options.gpu is None and lowering.plan.cycles < SMALL_CYCLES:
        policy = ResultRegions.NOTHING  # Its results may be NumPy's own arrays, with not a byte to spare.
    elif options.gpu is None and len(results) <= _FEW_RESULTS:
        policy = ResultRegions.ANYTHING
    arguments = [*(x for x in request.inputs if not x.is_constant), *given]
    return lowering.plan.finish(arguments, results, policy, request.leading)
