"""Where a run's time goes, beside what the machine could do."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from voxelith.backends.cpu import Step, default_threads
from voxelith.runtime.ceilings import ceilings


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
        self._steps: list[tuple[Step, float]] = []
        self._threads = default_threads()

    def _start(self, threads: int | None) -> list[tuple[Step, float]]:
        self._steps, self._threads = [], threads or default_threads()
        return self._steps

    @cached_property
    def ceilings(self) -> tuple[float, float]:
        """Floating-point operations a second, and bytes read plus written a second. Measuring takes about a second."""
        return ceilings(self._threads)

    @property
    def layers(self) -> list[LayerTime]:
        """Of the latest run, in order. A layer that is fused into another counts with that."""
        by_layer = defaultdict(list)
        for step, seconds in self._steps:
            by_layer[step.layer or "output"].append((step, seconds))
        return [self._layer(name, timed) for name, timed in by_layer.items()]

    def _layer(self, name: str, timed: list[tuple[Step, float]]) -> LayerTime:
        steps, seconds = [step for step, _ in timed], max(sum(seconds for _, seconds in timed), 1e-9)
        work = 2 * sum(step.multiply_adds for step in steps), sum(step.moved_bytes for step in steps)
        fma, copy = (amount / seconds / ceiling for amount, ceiling in zip(work, self.ceilings, strict=True))
        return LayerTime(name, tuple(dict.fromkeys(step.description for step in steps)), seconds, fma, copy)
