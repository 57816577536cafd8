"""A picture of a result: three orthogonal slices of the scan, with the labels laid over them."""

import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw, ImageFont

from voxelith.errors import OutputError
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import ceil_div
from voxelith.system.files import atomic_write, check_writable
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices, whole
from voxelith.volumes.arrays.pieces import Sliceable, pieces, read_box
from voxelith.volumes.joining import sampled_on_grid_of
from voxelith.volumes.labels import colour
from voxelith.volumes.volume import Volume

_PANEL = 420  # pixels
_OPACITY = 107
_LINE, _COLUMNS, _MOST_NAMES = 22, 4, 32  # of the legend
_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")

# For a cut across each axis of a volume in RAS order: its name, and the sides at its left, right, top and bottom.
_VIEWS = (("sagittal", "PASI"), ("coronal", "LRSI"), ("axial", "LRAP"))
_PLAIN_VIEWS = (("across axis 2", ""), ("across axis 1", ""), ("across axis 0", ""))
_AS_STORED = np.array([[0, 0, 1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])


def check_preview_writable(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise OutputError(f"Cannot write {str(path)!r}: a preview's name must end in .png.")
    check_writable(path)


def write_preview(path: Path, scan: Volume, result: Volume) -> None:
    """Draw three slices, which cross in the middle of what is labelled. Label 0 stays clear.

    Of several time points or channels, they show the first.
    """
    labels, names, is_anatomical = result.frames[0].channels[0], result.label_names or {}, scan.geometry.is_anatomical
    scan = sampled_on_grid_of(result, scan.like(scan.frames[0].channels[0]))
    # Other volumes are shown as their arrays are: the last axis runs to the right, and the others down.
    affine = scan.geometry.affine if is_anatomical else _AS_STORED @ scan.geometry.affine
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

    cuts = [plane(labels, axis) for axis in range(3)]
    legend = _legend(np.concatenate([each.ravel() for each in cuts]), names)
    picture = Image.new("RGB", (3 * _PANEL, _PANEL + _LINE * ceil_div(len(legend), _COLUMNS)))
    for axis, (name, sides) in enumerate(_VIEWS if is_anatomical else _PLAIN_VIEWS):
        width, height = np.delete(pixels, axis).tolist()
        panel = _overlay(values[axis], cuts[axis], window, (width, height))
        picture.paste(panel, (axis * _PANEL + (_PANEL - width) // 2, (_PANEL - height) // 2))
        _caption(picture, axis * _PANEL, name, sides)
    for index, label in enumerate(legend):
        entry = Image.new("RGB", (3 * _PANEL // _COLUMNS, _LINE))
        ImageDraw.Draw(entry).rectangle((12, 5, 24, 17), colour(label))
        text, font = _legible(names[label], label)
        ImageDraw.Draw(entry).text((32, _LINE // 2), text, "white", font, "lm")
        picture.paste(entry, (index % _COLUMNS * entry.width, _PANEL + index // _COLUMNS * _LINE))
    with atomic_write(path) as temporary:
        picture.save(temporary, "PNG")


def _legend(shown: Array, names: Mapping[int, str]) -> list[int]:
    """Return the named labels that cover most of the picture."""
    values, counts = np.unique(shown, return_counts=True)
    return sorted([int(x) for x in values[np.argsort(-counts)] if x and names.get(int(x))][:_MOST_NAMES])


def _legible(name: str, label: int) -> tuple[str, Any]:
    """Pillow's own font has little beyond ASCII. Where no font will do, accents go, or else the whole name."""
    fonts: list[Any] = [own := ImageFont.load_default(14)]
    for file in _SYSTEM_FONTS * (not name.isascii()):
        with suppress(OSError):
            fonts.append(ImageFont.truetype(file, 13))
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    for text, font in product((name, plain), fonts):
        if bytes(font.getmask("\uffff")) not in (bytes(font.getmask(x)) for x in text if not x.isascii()):
            return text, font
    return f"Label {label}", own


def _sampled(array: Sliceable, box: Box) -> Array:
    """Read a box of the first channel.

    A plane may not fit in memory, so no more of it is kept than the picture can show.
    """
    taken = [cells[:: ceil_div(len(cells), 2 * _PANEL)] for cells in box]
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
    colours = np.array([(*colour(int(label)), _OPACITY if label else 0) for label in present], np.uint8)[
        indices.reshape(labels.shape)
    ]
    scan = Image.fromarray(grey.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR).convert("RGBA")
    return Image.alpha_composite(scan, Image.fromarray(colours).resize(size, Image.Resampling.NEAREST))


def _caption(picture: Image.Image, left: int, name: str, sides: str) -> None:
    draw, font, half, margin = ImageDraw.Draw(picture), ImageFont.load_default(14), _PANEL // 2, 12
    places = [(margin, half), (_PANEL - margin, half), (half, margin), (half, _PANEL - margin)]
    for text, (x, y), anchor in [(name, (margin, margin), "lm"), *zip(sides, places, ["mm"] * 4, strict=False)]:
        draw.text((left + x, y), text, "white", font, anchor, stroke_width=1, stroke_fill="black")
