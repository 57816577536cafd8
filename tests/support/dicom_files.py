"""DICOM files that are built tag by tag. Pixels are (slice, row, column), and so the transpose of a volume."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

import voxelith as vx

# An oblique grid in DICOM's coordinates. Its rows are 0.8 mm apart, its columns 0.5 mm, and its slices 3 mm.
ALONG_ROW, DOWN_COLUMN, NORMAL = np.array([[0.6, 0.8, 0], [0, 0, -1], [-0.8, 0.6, 0]])
ORIGIN, STEP = np.array([12.0, -7, 40]), 3
PLANE = {"ImageOrientationPatient": [*ALONG_ROW, *DOWN_COLUMN], "PixelSpacing": [0.8, 0.5]}

# A test that expects a note says so.
STRICT = "error::voxelith.VolumeWarning"


def position(k):
    return np.round(ORIGIN + k * STEP * NORMAL, 6).tolist()


def placed(k):
    """The tags that put an image at slice k."""
    return PLANE | {"ImagePositionPatient": position(k)}


def affine(first=0, step=STEP):
    lps = np.column_stack([0.5 * ALONG_ROW, 0.8 * DOWN_COLUMN, step * NORMAL, position(first)])
    return np.vstack([lps * [[-1], [-1], [1]], [0, 0, 0, 1]])


def distinct_pixels(*shape, dtype=np.uint16):
    return np.random.default_rng(3).permutation(np.prod(shape)).reshape(shape).astype(dtype)


def item(**tags):
    """A tag whose value is None is left out."""
    dataset = pydicom.Dataset()
    dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
    return dataset


def save(name, pixels, kind=uid.CTImageStorage, syntax=uid.ExplicitVRLittleEndian, encode=None, **tags):
    """Save one frame or several. With SamplesPerPixel, the last axis is colour. `encode` compresses a frame."""
    shape = pixels.shape[:-1] if "SamplesPerPixel" in tags else pixels.shape
    usual = {
        "SOPClassUID": kind,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": "1.2.3.7",
        "SeriesNumber": 7,
        "NumberOfFrames": shape[0] if len(shape) == 3 else None,
        "Rows": shape[-2],
        "Columns": shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "HighBit": (tags.get("BitsStored") or 8 * pixels.itemsize) - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.astype(pixels.dtype.newbyteorder("<" if syntax.is_little_endian else ">")).tobytes(),
    }
    if encode:
        usual["PixelData"] = encapsulate([bytes(encode(frame)) for frame in (pixels if len(shape) == 3 else [pixels])])
    dataset = item(**usual | tags)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(name, enforce_file_format=True)
    return Path(name)


def save_slices(folder, pixels, prefix="", **tags):
    return [save(f"{folder}/{prefix}{k}", plane, **placed(k) | tags) for k, plane in enumerate(pixels)]


def groups(**sequences):
    """Functional groups, from the tags of each by its name without "Sequence"."""
    return item(**{f"{name}Sequence": [item(**tags)] for name, tags in sequences.items()})


def save_enhanced(name, pixels, slices, own=None, shared=None, kind=uid.EnhancedMRImageStorage, **tags):
    """Save frames at these slices. `own` has further groups for each frame, and `shared` for all."""
    frames = [
        groups(PlanePosition={"ImagePositionPatient": position(k)}, **more)
        for k, more in zip(slices, own or [{}] * len(slices), strict=True)
    ]
    common = {
        "PlaneOrientation": {"ImageOrientationPatient": PLANE["ImageOrientationPatient"]},
        "PixelMeasures": {"PixelSpacing": PLANE["PixelSpacing"], "SliceThickness": 1},
    }
    tags |= {"SharedFunctionalGroupsSequence": [groups(**common | (shared or {}))]}
    return save(name, pixels, kind, PerFrameFunctionalGroupsSequence=frames, **tags)


def check(name, values, wanted_affine=None, **options):
    """Read a volume, and compare it with values of (slice, row, column), which may have colour last."""
    volume = vx.read_volume(name, **options)
    np.testing.assert_array_equal(volume, values.T)
    np.testing.assert_allclose(volume.affine, affine() if wanted_affine is None else wanted_affine, atol=1e-5)
    return volume
