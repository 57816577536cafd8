"""The calibration that ImageJ keeps in a TIFF file's description: of lengths, of time and of values.

ImageJ stores 8-bit and 16-bit values unsigned, and shows each through a function. The key `cf` gives the function's
number, and `c0`, `c1` and so on its coefficients.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from voxelith.errors import VolumeError
from voxelith.shapes.dtypes import Array
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, Sliceable
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.time_steps import in_seconds


class _Calibration(NamedTuple):
    """One of ImageJ's calibration functions, and how many coefficients it takes."""

    coefficients: int
    formula: Callable[..., Array]


def _polynomial(x: Array, *coefficients: float) -> Array:
    return polyval(x, coefficients)


# The keys are the numbers in ImageJ's class Calibration. Where a formula is undefined, the value is ImageJ's.
_CALIBRATIONS = {
    **{degree - 1: _Calibration(degree + 1, _polynomial) for degree in (1, 2, 3, 4)},
    4: _Calibration(2, lambda x, a, b: a * np.exp(b * x)),
    5: _Calibration(2, lambda x, a, b: a * x**b),
    6: _Calibration(2, lambda x, a, b: a * np.where(x == 0, -1000, np.log(b * x))),
    7: _Calibration(4, lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b)),
    8: _Calibration(4, lambda x, a, b, c, d: np.where(x > a, b * (x - a) ** c * np.exp((a - x) / d), 0)),
    9: _Calibration(3, lambda x, a, b, c: np.where(x > c, a + b * np.log(x - c), np.nan)),
    10: _Calibration(4, lambda x, a, b, c, d: np.where((a <= x) & (x < d), c * ((x - a) / (d - x)) ** (1 / b), 0)),
    11: _Calibration(3, lambda x, a, b, c: a * np.exp(-b * x) + c),
    12: _Calibration(4, lambda x, a, b, c, d: a + (b - a) * np.exp(-((x - c) ** 2) / (2 * d**2))),
    13: _Calibration(3, lambda x, a, b, c: a * (1 - np.exp(-b * x)) + c),
    21: _Calibration(0, lambda x: np.log10(255 / np.maximum(x, 0.5))),
}
_NONE, _OPTICAL_DENSITY = 20, 21
_WHITE_IS_ZERO, _RGB = 0, 2  # TIFF's photometric interpretations


def steps(metadata: Mapping[str, Any], page: Any) -> dict[str, float]:
    """Return the spacing in millimetres, by axis letter, where the file has a unit of length."""
    sizes = dict(zip("xy", (1 / (count or math.nan) for count in page.resolution), strict=True))
    sizes["z"] = abs(metadata.get("spacing", 1))
    units = {axis: millimetres(_unescaped(str(metadata.get(f"{axis}unit", metadata.get("unit"))))) for axis in sizes}
    return {axis: size * unit for axis, size in sizes.items() if (unit := units[axis])}


def origins(metadata: Mapping[str, Any], spacing: Mapping[str, float]) -> dict[str, float]:
    """Return the first voxel's place. ImageJ states the reverse: the voxel at which the coordinates are 0."""
    return {axis: -metadata[key] * step for axis, step in spacing.items() if metadata.get(key := f"{axis}origin")}


def time_step(metadata: Mapping[str, Any]) -> float | None:
    return in_seconds(metadata.get("finterval"), _unescaped(str(metadata.get("tunit", "sec"))))


def options_for(geometry: Geometry, seconds: float | None) -> dict[str, Any]:
    """Return the options with which tifffile writes the calibration of a stack with the axes z, y and x."""
    z, y, x = (geometry.spacing * geometry.units_per_millimetre).tolist()
    metadata: dict[str, Any] = {"axes": "TZCYXS", "spacing": z}
    if geometry.has_spacing:
        metadata["unit"] = geometry.unit.replace("µm", "micron")
    if geometry.is_moved:
        zero = (-geometry.origin / geometry.spacing).tolist()
        metadata |= {f"{axis}origin": voxel for axis, voxel in zip("zyx", zero, strict=True) if voxel}
    if seconds:
        metadata["finterval"] = seconds
    return {"imagej": True, "resolution": (1 / x, 1 / y), "metadata": metadata}


def _unescaped(text: str) -> str:
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text)


def calibrated(voxels: Sliceable, metadata: Mapping[str, Any], page: Any) -> Sliceable:
    """Return the values that ImageJ shows. It calibrates neither floats nor colours."""
    number, dtype = metadata.get("cf", _NONE), voxels.dtype
    if number == _NONE or dtype.kind not in "ui" or dtype.itemsize > 2 or page.photometric == _RGB:
        return voxels
    advice = "In ImageJ, convert it to 32 bits, which applies the calibration"
    if number not in _CALIBRATIONS or (number == _OPTICAL_DENSITY and dtype.itemsize > 1):
        raise VolumeError(f"has ImageJ's calibration function {number}, which is unknown for {dtype.name}. {advice}")
    function = _CALIBRATIONS[number]
    coefficients = [metadata.get(f"c{n}") for n in range(function.coefficients)]
    if not all(isinstance(each, int | float) and math.isfinite(each) for each in coefficients):
        raise VolumeError(f"has ImageJ's calibration function {number} without its {len(coefficients)} coefficients")

    # The table starts at the dtype's lowest value, as ImageJ makes signed values unsigned when it opens a file.
    unsigned = np.arange(1 << 8 * dtype.itemsize, dtype=float)
    with np.errstate(all="ignore"):
        table = function.formula(unsigned, *np.array(coefficients, float))
    if number == _OPTICAL_DENSITY and _is_inverted(page):
        table = table[::-1]
    if metadata.get("zeroclip") is True:
        table = np.maximum(table, 0)
    if np.array_equal(table, signed := (unsigned - 32768).astype(np.int16)):  # ImageJ's way to store signed values
        table = signed
    return Mapped(voxels, partial(_looked_up, np.roll(table, np.iinfo(dtype).min)), table.dtype)


def _is_inverted(page: Any) -> bool:
    """Tell whether the image's lookup table runs from light to dark."""
    if page.colormap is None:
        return bool(page.photometric == _WHITE_IS_ZERO)
    return bool((np.diff(page.colormap[0].astype(int)) <= 0).all())


def _looked_up(table: Array, piece: Array, _: Box) -> Array:
    return table[piece]
