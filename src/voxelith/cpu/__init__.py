"""The CPU back end: kernel generators and the choice among them."""

from voxelith.backend.steps import Step
from voxelith.backend.tensor import Tensor
from voxelith.cpu.jit import host_target
from voxelith.cpu.kernel import Frame
from voxelith.cpu.lowering import lower
from voxelith.cpu.program import Program
from voxelith.cpu.threads import MOST_THREADS, default_threads

__all__ = [
    "MOST_THREADS",
    "Frame",
    "Program",
    "Step",
    "Tensor",
    "default_threads",
    "host_target",
    "lower",
]
