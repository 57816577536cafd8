"""The top layer of the builder: pointers, which count in elements and convert as they load and store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from voxelith.backends.common.expressions import register_dtype
from voxelith.backends.cpu.builder.emitter import Register
from voxelith.backends.cpu.builder.scalars import Condition, Index, Int, Variable
from voxelith.backends.cpu.builder.vectors import (
    Vector,
    VectorBuilder,
    element_type,
    from_memory,
    memory_dtype,
    to_memory,
)
from voxelith.backends.cpu.targets import Target
from voxelith.shapes.dtypes import FLOAT32, INT32, INT64, STORED_HALF, DType
from voxelith.shapes.rounding import ceil_div


@dataclass(frozen=True, eq=False)
class Pointer(Register):
    """The address of elements that are `stored` as one dtype and `loaded` as another.

    Lanes that a mask leaves out are never touched, and load as zero. `step` is the distance from one lane's element to
    the next, so with a step of 0 all lanes share one element.
    """

    k: Builder
    stored: DType
    loaded: DType

    def __add__(self, offset: Index) -> Pointer:
        return self.like(f"getelementptr {self._element}, {self}, {self.k.index(offset)}")

    def to(self, stored: DType | None, loaded: DType | None = None) -> Pointer:
        """Return a pointer to the same address, for elements of another dtype."""
        stored = self.stored if stored is None else stored
        return replace(self, stored=stored, loaded=register_dtype(stored if loaded is None else loaded))

    def load(self, mask: Condition | None = None, step: Index = 1) -> Vector:
        if isinstance(step, int) and mask is None and (pieces := self._pieces(step)):
            return self._pick(pieces, step, lambda start: (self + start).load())
        if isinstance(step, Int) or step not in (0, 1):
            return self.gather(self.k.lane_numbers() * step, mask)
        if step == 0:
            return self.splat()
        if mask is not None and self.stored == STORED_HALF and not self.k.target.cheap_masks:
            # No instruction masks such narrow lanes. The tensor has a margin, so a vector that has any of it is safe.
            anywhere = replace(self, name="%arguments")
            return mask.any().select(self, anywhere).load().where(mask, 0)
        if mask is not None:
            return self._masked("load", "p0", self, mask)
        vector = self.k.of(self._element)
        return self._decode(self.k.emit(Register, vector, f"load {vector}, {self}, align {self.stored.itemsize}"))

    def load_lanes(self, first: Int, stop: Int, step: int) -> Vector:
        """Load the lanes from `first` up to `stop`. For a small step, masked loads take the place of a gather."""
        if not (pieces := self._pieces(step)):
            return self.load(self.k.mask(first, stop), step)
        ends = first * step, (stop - 1) * step + 1
        return self._pick(pieces, step, lambda at: (self + at).load(self.k.mask(ends[0] - at, ends[1] - at)))

    def _pick(self, pieces: list[tuple[int, range]], step: int, load: Callable[[int], Vector]) -> Vector:
        result = self.k.vector(0, self.loaded)
        for start, lanes in pieces:
            picks = [self.k.lanes + lane * step - start if lane in lanes else lane for lane in range(self.k.lanes)]
            result = result.shuffle(load(start), picks)
        return result

    def gather(self, offsets: Vector, mask: Condition | None = None) -> Vector:
        return self._masked("gather", f"v{self.k.lanes}p0", self._lanes(offsets), mask)

    def splat(self) -> Vector:
        return self._decode(self.k.broadcast(self._scalar()))

    def store(self, vector: Vector, mask: Condition | None = None, step: Index = 1) -> None:
        """Store a vector's lanes `step` elements apart. With a step of 0, store only the first lane."""
        k, value = self.k, self._encode(vector, mask)
        if isinstance(step, int) and mask is None and k.target.cheap_masks and (pieces := self._pieces(step)):
            for start, lanes in pieces:
                owners = [divmod(start + place, step) for place in range(k.lanes)]
                used = k.literal("i1", [int(lane in lanes and not rest) for lane, rest in owners])
                (self + start).store(
                    vector.shuffle(vector, [lane for lane, _ in owners]), Condition(k, used.type, used.name)
                )
        elif isinstance(step, Int) or step not in (0, 1):
            places = self._lanes(k.lane_numbers() * step)
            k.call(f"masked.scatter.{value.suffix}.v{k.lanes}p0", value, places, self._alignment, self._or_all(mask))
        elif step and mask is not None:
            k.call(f"masked.store.{value.suffix}.p0", value, self, self._alignment, mask)
        else:
            k.write(f"store {value if step else value.lane(0)}, {self}, align {self.stored.itemsize}")

    def store_first(self, vector: Vector, count: int) -> None:
        """Store so many leading lanes. Where masks are slow, a few narrow stores are much quicker than a masked one."""
        value, lanes = self._encode(vector, self.k.mask(0, count)), ", ".join(f"i32 {lane}" for lane in range(count))
        part = self.k.assign(f"shufflevector {value}, {value}, <{count} x i32> <{lanes}>")
        self.k.write(f"store <{count} x {self._element}> {part}, {self}, align {self.stored.itemsize}")

    def stream(self, vector: Vector) -> None:
        """Store past the caches. The address must be a multiple of the stored vector's size."""
        size = self.k.lanes * self.stored.itemsize
        self.k.write(f"store {self._encode(vector, None)}, {self}, align {size}, !nontemporal !{{i32 1}}")

    def add_at(self, offsets: Vector, floats: Vector) -> None:
        """Add each lane to the element at its offset. The lanes go one after another, so offsets may repeat."""
        for lane in range(self.k.lanes):
            place = self.like(f"getelementptr {self._element}, {self}, {offsets.lane(lane)}")
            old = place._scalar()
            self.k.write(f"store {old.like(f'fadd {old}, {floats.lane(lane).name}')}, {place}")

    def prefetch(self, level: int) -> None:
        """Prefetch the cache line at this address into the cache of this level. The address need not be valid."""
        level = min(level, self.k.target.prefetch_level)
        read, locality, data = (Register(self.k, "i32", str(flag)) for flag in (0, 4 - level, 1))
        self.k.call("prefetch.p0", self, read, locality, data)

    def prefetch_to_write(self) -> None:
        """Prefetch the cache line at this address, and take it from any other core's cache, as a store would."""
        write, locality, data = (Register(self.k, "i32", str(flag)) for flag in (1, 3, 1))
        self.k.call("prefetch.p0", self, write, locality, data)

    def __getitem__(self, index: Index) -> Int:
        return self.k.emit(Int, "i64", f"load i64, {self.to(INT64) + index}, align 8")

    def __setitem__(self, index: Index, value: Index) -> None:
        self.k.write(f"store {self.k.index(value)}, {self.to(INT64) + index}, align 8")

    def _pieces(self, step: int) -> list[tuple[int, range]]:
        """Return the offsets of contiguous vectors that cover an access with a small step, and the lanes in each.

        No vector reaches past the last lane's element. The list is empty unless the step is small.
        """
        lanes = self.k.lanes
        if not 1 < step <= lanes // 2:
            return []
        starts = range(0, (lanes - 1) * step + 1, lanes)
        last = (lanes - 1) * step + 1 - lanes
        return [(min(at, last), range(ceil_div(at, step), min(ceil_div(at + lanes, step), lanes))) for at in starts]

    @property
    def _element(self) -> str:
        return element_type(memory_dtype(self.stored))

    @property
    def _alignment(self) -> Register:
        return Register(self.k, "i32", str(self.stored.itemsize))

    def _scalar(self) -> Register:
        return self.k.emit(Register, self._element, f"load {self._element}, {self}, align {self.stored.itemsize}")

    def _masked(self, kind: str, suffix: str, source: Register, mask: Condition | None) -> Vector:
        zero = self.k.vector(0, memory_dtype(self.stored))
        name = f"masked.{kind}.{zero.suffix}.{suffix}"
        return self._decode(
            self.k.intrinsic(Register, zero.type, name, source, self._alignment, self._or_all(mask), zero)
        )

    def _encode(self, vector: Vector, mask: Condition | None) -> Vector:
        if self.stored == STORED_HALF:
            self.k.note_stored(vector.where(mask, 0))
        return to_memory(vector, self.stored)

    def _decode(self, raw: Register) -> Vector:
        return from_memory(self.k.typed(raw, memory_dtype(self.stored)), self.stored).astype(self.loaded)

    def _lanes(self, offsets: Vector) -> Register:
        return self.k.emit(Register, self.k.of("ptr"), f"getelementptr {self._element}, {self}, {offsets}")

    def _or_all(self, mask: Condition | None) -> Register:
        return self.k.literal("i1", [1] * self.k.lanes) if mask is None else mask


class Builder(VectorBuilder):
    """A kernel under construction. `dtype` sets the number of lanes, and is the default for vectors and pointers."""

    def __init__(self, target: Target, dtype: DType) -> None:
        super().__init__(target, dtype)
        self.scratch = Pointer(self, "ptr", "%scratch", dtype, dtype)
        # The bits of magnitudes rank as the numbers do, with NaN above them all.
        self._peak, self._has_peak = Variable(self.vector(0, INT32)), False

    def note_stored(self, vector: Vector) -> None:
        """Count these values among those that the kernel has stored in 16 bits."""
        magnitude = vector.astype(FLOAT32).bits() & 0x7FFFFFFF
        self._peak.value, self._has_peak = magnitude.at_least(self._peak.value), True

    def record_peak(self) -> None:
        """Raise the word at the argument "peak" to the bits of the largest magnitude that was noted, if any was."""
        for lane in range(self.lanes) if self._has_peak else ():
            largest = self._peak.value.astype(INT64).lane(lane)
            self.assign(f"atomicrmw max {self.pointer('peak', INT64)}, {largest} monotonic")

    def pointer(self, name: str, stored: DType | None = None, loaded: DType | None = None) -> Pointer:
        return Pointer(self, "ptr", self._argument("ptr", name), self.dtype, self.dtype).to(stored, loaded)
