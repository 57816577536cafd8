"""The choices that a plan is compiled under."""

from dataclasses import dataclass, replace

from voxelith.arguments import PRECISIONS, one_of, whole_number
from voxelith.backends.cuda import open_gpu
from voxelith.errors import ArgumentError
from voxelith.system.cores import MOST_THREADS

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class CompileOptions:
    threads: int
    algorithm: str = "auto"
    gpu: int | None = None  # a GPU's number, or None for the CPU
    precision: str = "exact"
    is_lean: bool = False  # The plan spends more time than usual to save memory.

    def __post_init__(self) -> None:
        if self.precision == "half" and self.gpu is not None:
            raise ArgumentError("Half precision is for the CPU. On a GPU, give the network and its input as float16.")

    @property
    def in_exact_precision(self) -> "CompileOptions":
        return replace(self, precision="exact")


def parse_precision(where: str, precision: object) -> str:
    return one_of(where, "precision", precision, PRECISIONS)


def parse_device(where: str, device: object) -> int | None:
    """Return the number of PyTorch's current GPU, or None for the CPU."""
    return None if one_of(where, "device", device, DEVICES) == "cpu" else open_gpu().index


def check_threads(where: str, threads: object) -> None:
    if threads is not None and whole_number(where, "threads", threads, 1) > MOST_THREADS:
        raise ArgumentError(f"{where}: threads must be at most {MOST_THREADS}, not {threads}.")
