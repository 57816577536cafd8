"""The CPU back end: kernel generators and the choice among them."""

from voxelith.backends.common.steps import Step
from voxelith.backends.cpu.jit import host_target
from voxelith.backends.cpu.lowering import lower
from voxelith.backends.cpu.program import PlanBuilder
from voxelith.backends.cpu.schedule import Frame
from voxelith.plan.tensor import Tensor
from voxelith.system.cores import MOST_THREADS, default_threads

__all__ = [
    "MOST_THREADS",
    "Frame",
    "PlanBuilder",
    "Step",
    "Tensor",
    "default_threads",
    "host_target",
    "lower",
]
