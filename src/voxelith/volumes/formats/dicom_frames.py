"""Where the frames of one DICOM file lie, through pydicom. ITK hides that, and takes any frames for an even stack."""

from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from voxelith.errors import VolumeError
from voxelith.ir import Array


def frame_affines(path: Path, whole: Array, count: int) -> list[Array] | None:
    """In LPS, or None if the file does not say. `whole` is ITK's affine, which holds for files with one position."""
    file = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    if not (frames := file.get("PerFrameFunctionalGroupsSequence")):
        if not any(x.keyword == "ImageOrientationPatient" and x.value for x in file.iterall()):
            return None
        return [np.column_stack([whole[:, :3], whole @ [0, 0, k, 1]]) for k in range(count)]
    if len(frames) != count:
        raise VolumeError(f"is truncated or damaged: it describes {len(frames)} frames, and holds {count}")

    def each(sequence: str, name: str) -> list[Any]:
        shared = file.get("SharedFunctionalGroupsSequence") or ()
        items = ([item for group in (own, *shared) for item in group.get(sequence) or ()] for own in frames)
        return [found[0].get(name) if found else None for found in items]

    if any(len(set(each("PixelValueTransformationSequence", f"Rescale{x}"))) > 1 for x in ("Slope", "Intercept")):
        raise VolumeError("has frames with slopes or intercepts of their own. Convert it to NIfTI, as with dcm2niix")
    corners = each("PlanePositionSequence", "ImagePositionPatient")
    directions = each("PlaneOrientationSequence", "ImageOrientationPatient")
    spacings = each("PixelMeasuresSequence", "PixelSpacing")
    if not all([*corners, *directions, *spacings]):
        return None
    affines = np.tile(np.eye(4), (count, 1, 1))
    steps = np.array(directions, float).reshape(-1, 2, 3) * np.array(spacings, float)[:, ::-1, None]
    if not np.allclose(steps, steps[0], atol=1e-3):
        raise VolumeError("has frames of several orientations or spacings, so they make no volume")
    affines[:, :3, :2], affines[:, :3, 3] = steps.transpose(0, 2, 1), corners
    affines[:, :3, 2] = np.cross(*np.array(directions[0], float).reshape(2, 3))
    return list(affines)
