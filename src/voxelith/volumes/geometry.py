"""The geometry of a volume: where its voxels lie in space, and how much of that is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voxelith.errors import ArgumentError, VolumeError
from voxelith.shapes.dtypes import Array
from voxelith.volumes.axis_names import USUAL_NAMES

_VERSION = 1
_SIDES = ("LR", "PA", "IS")  # for each axis of the world, its negative and its positive side
_LPS = np.diag([-1.0, -1, 1, 1])
_MILLIMETRES = {
    name: size
    for size, names in {
        1e-9: "pm picometer picometre",
        1e-7: "å angstrom angstroms",
        1e-6: "nm nanometer nanometre nanometers nanometres",
        1e-3: "um μm micron microns micrometer micrometre micrometers micrometres",
        1.0: "mm millimeter millimetre millimeters millimetres",
        10.0: "cm centimeter centimetre centimeters centimetres",
        25.4: "in inch inches",
        100.0: "dm decimeter decimetre",
        1e3: "m meter metre",
    }.items()
    for name in names.split()
}


def millimetres(unit: object) -> float | None:
    """Return the millimetres in a unit of length, however a format spells it, or None if the unit is unknown."""
    return _MILLIMETRES.get(str(unit).strip().casefold())


def nifti_unit(header: Any) -> float:
    """Return the millimetres in a NIfTI header's unit of length, by its three lowest bits. Naming none means 1."""
    return {1: 1e3, 3: 1e-3}.get(int(header["xyzt_units"]) % 8, 1.0)


@dataclass(frozen=True, eq=False)
class Geometry:
    """The place of a grid of voxels in space.

    `affine` takes a voxel's indices to millimetres: towards the right, anterior and superior, if `is_anatomical`.
    Unless `has_spacing`, the lengths are in no known unit. `header` is that of a NIfTI file with this geometry.
    `axis_names` are the names of the three axes, such as x, y and z, if the file names them. `is_scan` says that
    the file indexes its voxels (i, j, k), so that its slices lie along the last axis, and not (z, y, x) as a stack.
    `moved_origin` is the `origin` of a grid that was shifted or rescaled since it was read, and otherwise None.
    """

    affine: Array = field(default_factory=lambda: np.eye(4))
    has_spacing: bool = False
    is_anatomical: bool = False
    header: Any = None
    axis_names: tuple[str, ...] | None = None
    is_scan: bool = False
    moved_origin: Array | None = None

    @staticmethod
    def of_world(affine: Array, unit: float = 1) -> Geometry:
        """Return the geometry of a RAS affine whose unit is `unit` mm.

        A degenerate affine gives an unknown geometry.
        """
        affine = np.diag([unit, unit, unit, 1]) @ np.nan_to_num(affine, nan=0, posinf=0, neginf=0)
        return Geometry(affine, True, True) if np.linalg.matrix_rank(affine[:3, :3]) == 3 else Geometry()

    @staticmethod
    def of_spacing(spacing: Sequence[Any], origin: Sequence[float] = (0, 0, 0), has_unit: bool = True) -> Geometry:
        if not all(step is not None and 0 < step < np.inf for step in spacing):
            return Geometry()
        affine = np.diag([*map(float, spacing), 1])
        affine[:3, 3] = origin
        return Geometry(affine, has_unit)

    @staticmethod
    def of_lps(affine: Array, unit: float = 1) -> Geometry:
        """Return the geometry of an LPS affine, which counts towards the left and posterior, as DICOM and ITK do."""
        return Geometry.of_world(_LPS @ affine, unit)

    @property
    def lps(self) -> Array:
        return _LPS @ self.affine if self.is_anatomical else self.affine

    @property
    def spacing(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def stated_spacing(self) -> tuple[float, ...] | None:
        """A NIfTI header's own field for the spacing, in millimetres. An oblique affine has that only rounded."""
        if self.header is None or not all(0 < step < np.inf for step in self.header["pixdim"][1:4]):
            return None
        return tuple(step * nifti_unit(self.header) for step in self.header["pixdim"][1:4].tolist())

    @property
    def origin(self) -> Array:
        """The place of the first voxel along the grid's own axes, for formats that cannot state a rotation.

        Such a format shows a scan from its first voxel on, so the grids that are moved from a scan count from there.
        """
        if self.moved_origin is not None:
            return self.moved_origin
        if self.is_anatomical:
            return np.zeros(3)
        _, world_axes = np.nonzero(self.affine[:3, :3].T)
        return self.affine[world_axes if len(world_axes) == 3 else [0, 1, 2], 3]

    @property
    def is_moved(self) -> bool:
        """Whether the grid was shifted or rescaled, so that it lies over its source only if its origin is written."""
        return self.moved_origin is not None

    @property
    def units_per_millimetre(self) -> float:
        """The factor that takes lengths from the affine to `unit`."""
        return 1 if self.unit == "mm" else 1e3

    @property
    def unit(self) -> str:
        """The unit in which to show and write the spacing: µm for microscopic voxels, and otherwise mm."""
        return "µm" if self.has_spacing and self.spacing.min() < 0.02 else "mm"

    @property
    def orientation(self) -> str | None:
        """The side that each axis points to most nearly, as in "RAS", or None if that is not known."""
        from nibabel.orientations import aff2axcodes

        return "".join(aff2axcodes(self.affine)) if self.is_anatomical else None

    @property
    def voxel_millilitres(self) -> float | None:
        """The volume of one voxel, if it is known. Under shear, it is less than the product of the spacings."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1e3 if self.has_spacing else None

    def turn_to(self, orientation: str) -> tuple[list[int], list[int]]:
        """Return how to reach an orientation: the old axis that becomes each new one, and the new axes to flip."""
        own = self.orientation or ""
        axes = [[_world_axis(side) for side in own].index(_world_axis(side)) for side in orientation]
        return axes, [n for n, axis in enumerate(axes) if own[axis] != orientation[n]]

    def moved(self, axes: Sequence[int], starts: Sequence[float], steps: Sequence[float]) -> Geometry:
        """Return the geometry of another grid.

        Its voxel v has the index starts[n] + v[n] × steps[n] along `axes[n]` of this one.
        """
        change = np.diag([0.0, 0, 0, 1])
        change[axes, range(3)], change[axes, 3] = steps, starts
        if np.array_equal(change, np.eye(4)):
            return self
        # Names move with their axes, except the usual ones: whoever reorders those wants the new order written.
        names = self.axis_names and tuple(self.axis_names[axis] for axis in axes)
        names = None if self.axis_names == USUAL_NAMES and names != USUAL_NAMES else names
        origin = np.sign(steps) * (self.origin[list(axes)] + self.spacing[list(axes)] * starts)
        is_moved = self.is_moved or any(starts) or any(step != 1 for step in steps)
        return replace(
            self, affine=self.affine @ change, header=None, axis_names=names, moved_origin=origin if is_moved else None
        )

    def with_spacing(self, spacing: Sequence[float]) -> Geometry:
        """Return the geometry with its spacing corrected, which does not count as moving the grid."""
        corrected = self.moved([0, 1, 2], [0] * 3, (spacing / self.spacing).tolist())
        return replace(corrected, has_spacing=True, moved_origin=self.moved_origin)

    def with_orientation(self, orientation: str) -> Geometry:
        affine = np.diag([0.0, 0, 0, 1])
        for axis, side in enumerate(orientation):
            affine[_world_axis(side), axis] = self.spacing[axis] * (1 if side in "RAS" else -1)
        return replace(self, affine=affine, is_anatomical=True, header=None, moved_origin=None)

    def with_origin(self, origin: Sequence[float]) -> Geometry:
        """Return the geometry with the `origin` that a file states beside its record, unless that is 0."""
        return replace(self, moved_origin=np.array(origin, float)) if any(origin) else self

    def as_record(self) -> dict[str, Any]:
        """Return the geometry as JSON data, for formats that have no place of their own for an affine."""
        flags = {"has_spacing": self.has_spacing, "is_anatomical": self.is_anatomical}
        return {"version": _VERSION, "affine": self.affine.tolist(), **flags}

    @staticmethod
    def of_record(record: Any) -> Geometry:
        if record["version"] > _VERSION:
            raise VolumeError("has a geometry that a newer Voxelith wrote")
        found = Geometry.of_world(np.array(record["affine"], float).reshape(4, 4))
        return Geometry(
            found.affine, bool(record["has_spacing"]), found.is_anatomical and bool(record["is_anatomical"])
        )


def _world_axis(side: str) -> int:
    return next((axis for axis, sides in enumerate(_SIDES) if side in sides), -1)


def parse_orientation(name: str, value: object) -> str:
    if not isinstance(value, str) or sorted(map(_world_axis, value.upper())) != [0, 1, 2]:
        raise ArgumentError(f"{name} takes one letter each of R or L, A or P, and S or I, as in RAS, not {value!r}.")
    return value.upper()
