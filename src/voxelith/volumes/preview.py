"""A picture of a result: three orthogonal slices of the scan, with the labels laid over them."""

import colorsys
from pathlib import Path

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw, ImageFont

from voxelith.errors import OutputError
from voxelith.files import atomic_write, check_writable
from voxelith.ir import Array
from voxelith.storage.boxes import Box, as_box, cut, shape_of, slices, whole
from voxelith.storage.pieces import Sliceable, pieces, read_box
from voxelith.volumes.nifti import Volume

_PANEL = 420  # pixels
_OPACITY = 0.42

# For a cut across each axis of a volume in RAS order: its name, and the sides at its left, right, top and bottom.
_VIEWS = (("sagittal", "PASI"), ("coronal", "LRSI"), ("axial", "LRAP"))


def check_preview_writable(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise OutputError(f"Cannot write {str(path)!r}: a preview's name must end in .png.")
    check_writable(path)


class _Labels:
    def __init__(self, scores: Sliceable, threshold: float) -> None:
        self._scores, self._threshold, self.shape, self.dtype = scores, threshold, scores.shape[1:], np.dtype(np.uint32)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        """A class at a time, since all of them might not fit."""
        box, classes = as_box(index, self.shape), self._scores.shape[0]
        best = read_box(self._scores, (range(1), *box))[0]
        labels = ((best > self._threshold) & (classes == 1)).astype(self.dtype)
        for label in range(1, classes):
            scores = read_box(self._scores, (range(label, label + 1), *box))[0]
            labels[scores > best], best = label, np.maximum(best, scores)
        return labels


def as_labels(scores: Sliceable, are_probabilities: bool) -> Sliceable:
    return _Labels(scores, 0.5 if are_probabilities else 0)


def write_preview(path: Path, scan: Volume, labels: Sliceable) -> None:
    """The slices cross in the middle of what is labelled. Label 0 stays clear."""
    affine = np.eye(4) if scan.header is None else np.nan_to_num(scan.header.get_best_affine())
    affine = affine if np.linalg.matrix_rank(affine[:3, :3]) == 3 else np.eye(4)
    turn = orientations.io_orientation(affine)
    stored_axes = np.argsort(turn[:, 0])
    extent = (np.linalg.norm(affine[:3, :3], axis=0) * scan.grid)[stored_axes]
    pixels = np.maximum(np.round(extent / extent.max() * _PANEL).astype(int), 1)

    counts = [np.zeros(size, np.int64) for size in scan.grid]
    for box, piece in pieces(labels):
        for axis, cells in enumerate(slices(box)):
            counts[axis][cells] += np.count_nonzero(piece, tuple({0, 1, 2} - {axis}))

    def plane(array: Sliceable, axis: int) -> Array:
        stored = stored_axes[axis]
        n = counts[stored][:: (sign := int(turn[stored, 1]))]
        middle = range(len(n))[::sign][int(np.searchsorted(np.cumsum(n), n.sum() / 2)) if n.any() else len(n) // 2]
        box = tuple(range(middle, middle + 1) if at == stored else range(size) for at, size in enumerate(scan.grid))
        thin = _sampled(array, box)
        return np.rot90(orientations.apply_orientation(thin, turn).squeeze(axis))

    values = [plane(scan.data, axis) for axis in range(3)]
    shown = np.concatenate([each.ravel() for each in values]).astype(np.float64)
    finite = shown[np.isfinite(shown)]
    window = np.percentile(finite, [0.5, 99.5]) if finite.size else np.zeros(2)

    picture = Image.new("RGB", (3 * _PANEL, _PANEL))
    for axis, (name, sides) in enumerate(_VIEWS):
        width, height = np.delete(pixels, axis).tolist()
        panel = _overlay(values[axis], plane(labels, axis), window, (width, height))
        picture.paste(panel, (axis * _PANEL + (_PANEL - width) // 2, (_PANEL - height) // 2))
        _caption(picture, axis * _PANEL, name, sides)
    with atomic_write(path) as temporary:
        picture.save(temporary, "PNG")


def _sampled(array: Sliceable, box: Box) -> Array:
    """Of the first channel. A plane may not fit in memory, so no more of it is kept than the picture can show."""
    taken = [cells[:: -(-len(cells) // (2 * _PANEL))] for cells in box]
    found, channel = np.empty(shape_of(tuple(taken)), array.dtype), (range(1),) * (len(array.shape) - 3)
    for part in cut(whole(found.shape), [max(_PANEL // cells.step, 1) for cells in taken]):
        own = [cells[at.start : at.stop] for cells, at in zip(taken, part, strict=True)]
        hull = tuple(range(cells[0], cells[-1] + 1) for cells in own)
        piece = read_box(array, channel + hull).reshape(shape_of(hull))
        found[slices(part)] = piece[tuple(slice(None, None, cells.step) for cells in own)]
    return found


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
