"""A picture of a result: three orthogonal slices of the scan, with the labels laid over them."""

import colorsys
from pathlib import Path

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw, ImageFont

from voxelith.errors import OutputError
from voxelith.files import atomic_write, check_writable
from voxelith.ir import Array
from voxelith.volumes.nifti import Volume

_PANEL = 420  # pixels
_OPACITY = 0.42

# For a cut across each axis of a volume in RAS order: its name, and the sides at its left, right, top and bottom.
_VIEWS = (("sagittal", "PASI"), ("coronal", "LRSI"), ("axial", "LRAP"))


def check_preview_writable(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise OutputError(f"Cannot write {str(path)!r}: a preview's name must end in .png.")
    check_writable(path)


def write_preview(path: Path, scan: Volume, labels: Array) -> None:
    """The slices cross in the middle of what is labelled. Label 0 stays clear."""
    affine = np.nan_to_num(scan.header.get_best_affine())
    affine = affine if np.linalg.matrix_rank(affine[:3, :3]) == 3 else np.eye(4)
    turn = orientations.io_orientation(affine)
    values, labels = (orientations.apply_orientation(array, turn) for array in (scan.data[0], labels))
    extent = np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(turn[:, 0])] * values.shape
    pixels = np.maximum(np.round(extent / extent.max() * _PANEL).astype(int), 1)

    labelled = labels != 0
    counts = [labelled.sum(axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]
    middle = [int(np.searchsorted(np.cumsum(n), n.sum() / 2)) if n.any() else len(n) // 2 for n in counts]
    cuts = [(slice(None),) * axis + (middle[axis],) for axis in range(3)]
    shown = np.concatenate([values[cut].ravel() for cut in cuts]).astype(np.float64)
    finite = shown[np.isfinite(shown)]
    window = np.percentile(finite, [0.5, 99.5]) if finite.size else np.zeros(2)

    picture = Image.new("RGB", (3 * _PANEL, _PANEL))
    for axis, (name, sides) in enumerate(_VIEWS):
        width, height = np.delete(pixels, axis).tolist()
        panel = _overlay(np.rot90(values[cuts[axis]]), np.rot90(labels[cuts[axis]]), window, (width, height))
        picture.paste(panel, (axis * _PANEL + (_PANEL - width) // 2, (_PANEL - height) // 2))
        _caption(picture, axis * _PANEL, name, sides)
    with atomic_write(path) as temporary:
        picture.save(temporary, "PNG")


def _overlay(values: Array, labels: Array, window: Array, size: tuple[int, int]) -> Image.Image:
    grey = np.nan_to_num(np.interp(values, [window[0], max(window[1], np.nextafter(window[0], np.inf))], [0, 255]))
    present, indices = np.unique(labels, return_inverse=True)
    colours = np.array([_colour(int(label)) for label in present], np.uint8)[indices.reshape(labels.shape)]
    scan = Image.fromarray(grey.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR).convert("RGBA")
    return Image.alpha_composite(scan, Image.fromarray(colours).resize(size, Image.Resampling.NEAREST))


def _colour(label: int) -> tuple[float, ...]:
    """Steps of the golden ratio round the hues keep neighbouring labels apart, however many there are."""
    rgb = colorsys.hsv_to_rgb((label * 0.618 - 0.03) % 1, 0.9, 1 - 0.15 * (label // 5 % 3))
    return tuple(255 * part for part in (*rgb, _OPACITY if label else 0))


def _caption(picture: Image.Image, left: int, name: str, sides: str) -> None:
    draw, font, half, margin = ImageDraw.Draw(picture), ImageFont.load_default(14), _PANEL // 2, 12
    places = [(margin, half), (_PANEL - margin, half), (half, margin), (half, _PANEL - margin)]
    for text, (x, y), anchor in [(name, (margin, margin), "lm"), *zip(sides, places, ["mm"] * 4, strict=True)]:
        draw.text((left + x, y), text, "white", font, anchor, stroke_width=1, stroke_fill="black")
