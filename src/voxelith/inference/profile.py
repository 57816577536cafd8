"""Where a run's time goes, beside what the machine could do."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from voxelith.backends.cpu.driver.linking import Timings
from voxelith.system.cores import default_threads


@dataclass(frozen=True)
class LayerTime:
    """The shares count what the kernels do: for Winograd's, fewer multiply-adds than the layer's definition has."""

    name: str
    kernels: tuple[str, ...]
    seconds: float
    fma_share: float
    copy_share: float


class Profile:
    """Pass it to `predict` or `predict_file`, and then read `layers`."""

    def __init__(self) -> None:
        self._timings: Timings = []
        self._threads = default_threads()

    def _start(self, threads: int | None) -> Timings:
        self._timings, self._threads = [], threads or default_threads()
        return self._timings

    @cached_property
    def ceilings(self) -> tuple[float, float]:
        """Floating-point operations a second, and bytes read plus written a second. Measuring takes about a second."""
        from voxelith.runtime.ceilings import ceilings  # It needs the compiler.

        return ceilings(self._threads)

    @property
    def layers(self) -> list[LayerTime]:
        """Of the latest run, in order. A layer that is fused into another counts with that."""
        by_layer = defaultdict(list)
        for launch, seconds in self._timings:
            by_layer[launch.layer or "output"].append((launch, seconds))
        return [self._layer(name, timed) for name, timed in by_layer.items()]

    def _layer(self, name: str, timed: Timings) -> LayerTime:
        launches, seconds = [launch for launch, _ in timed], max(sum(seconds for _, seconds in timed), 1e-9)
        work = 2 * sum(launch.multiply_adds for launch in launches), sum(launch.moved_bytes for launch in launches)
        fma, copy = (amount / seconds / ceiling for amount, ceiling in zip(work, self.ceilings, strict=True))
        return LayerTime(name, tuple(dict.fromkeys(launch.description for launch in launches)), seconds, fma, copy)
