"""How a predictor runs, as opposed to what it computes, which its `Settings` say."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from voxelith.arguments import ALGORITHMS, AnyPath, flag, one_of, whole_number
from voxelith.errors import ArgumentError, extra
from voxelith.runtime.budget import Budget, parse_bytes
from voxelith.runtime.options import CompileOptions, check_threads, parse_device, parse_precision
from voxelith.system.cores import default_threads
from voxelith.volumes.arrays.scratch import Scratch
from voxelith.volumes.stored import Reading

if TYPE_CHECKING:
    from voxelith.inference.profile import Profile
    from voxelith.inference.recipe.prepared import Prepared
    from voxelith.inference.tiling.summary import Tiling


@dataclass(frozen=True)
class RunOptions:
    """The options of a `Predictor` by the same names. Making one checks them."""

    overwrite: bool
    params: AnyPath | None
    reading: Reading
    mask: Any
    memory: int | str | Budget | None
    scratch: AnyPath | None
    workers: int | None
    scheduler: Any
    threads: int | None
    device: str
    algorithm: str
    precision: str
    progress: Callable[[float], object] | None
    on_input: Callable[[Prepared], object] | None
    on_plan: Callable[[Tiling], object] | None
    profile: Profile | None

    def __post_init__(self) -> None:
        flag("predict_file", "overwrite", self.overwrite)
        check_threads("predict", self.threads)
        if self.is_spread:
            self._check_spread()
        Scratch(self.scratch)
        for name in ("progress", "on_input", "on_plan"):
            if (callback := getattr(self, name)) is not None and not callable(callback):
                raise ArgumentError(f"predict: {name} must be a function, not {type(callback).__name__}.")
        _ = self.total_bytes  # Parsing it checks it.
        if self.compiling.gpu is not None and self.profile:
            raise ArgumentError("A profile is of the CPU's kernels. For a GPU's, use NVIDIA's Nsight Systems.")

    @property
    def is_spread(self) -> bool:
        return self.workers is not None or self.scheduler is not None

    @cached_property
    def cpu_threads(self) -> int:
        return int(self.threads or default_threads())

    @cached_property
    def compiling(self) -> CompileOptions:
        algorithm, gpu = (
            one_of("predict", "algorithm", self.algorithm, ALGORITHMS),
            parse_device("predict", self.device),
        )
        return CompileOptions(
            self.cpu_threads if gpu is None else 1, algorithm, gpu, parse_precision("predict", self.precision)
        )

    @property
    def recorded(self) -> dict[str, Any]:
        """Those that affect the rounding, as reports and unfinished runs record them. Exact precision goes unsaid."""
        precision = {} if self.precision == "exact" else {"precision": self.precision}
        return {"device": self.device, "algorithm": self.algorithm, **precision}

    @cached_property
    def total_bytes(self) -> int | Budget | None:
        return self.memory if self.memory is None or isinstance(self.memory, Budget) else parse_bytes(self.memory)

    @property
    def process_bytes(self) -> int | Budget | None:
        """The budget of the process, if one is given. On a GPU, `memory` bounds the tensors there instead."""
        return self.total_bytes if self.compiling.gpu is None else None

    def _check_spread(self) -> None:
        if self.device != "cpu":
            raise ArgumentError(f"Workers run on the CPU, so they cannot be used with the device {self.device!r}.")
        if self.workers is not None:
            whole_number("predict_file", "workers", self.workers, 1)
            if self.scheduler is not None:
                raise ArgumentError("Choose either a number of new workers or a scheduler that has its own.")
        if self.profile:
            raise ArgumentError("A profile is of one process, and cannot be taken of workers.")
        with extra("dask"):
            import voxelith.inference.tiling.cluster  # noqa: F401
