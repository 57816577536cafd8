"""Writes a volume to a file, in the format that its name ends in. The file appears whole or not at all."""

from collections.abc import Sequence
from pathlib import Path

from voxelith.errors import OutputError
from voxelith.system.files import atomic_write, check_writable
from voxelith.volumes.formats import FORMATS, MGH, WRITTEN, ZARR, Format, extension_of
from voxelith.volumes.partial_zarr import PartialZarr
from voxelith.volumes.volume import Volume, frames_and_channels


def output_format(path: Path, are_labels: bool) -> Format:
    """Return the format for this path. Raise now what writing would raise after the work is done."""
    if (extension := extension_of(path)) is None or not (found := FORMATS[extension]).is_written:
        raise OutputError(f"Cannot write {str(path)!r}: the name must end in {WRITTEN}.")
    if extension == ".seg.nrrd" and not are_labels:
        raise OutputError(f"Cannot write {str(path)!r}: a .seg.nrrd file holds labels, so ask for --labels.")
    found.load()
    if found != ZARR:
        check_writable(path)
    return found


def check_holds(path: Path, shape: Sequence[int], are_labels: bool) -> None:
    """Raise unless the format that the name ends in has a place for a volume of this shape."""
    found, (frames, channels) = output_format(path, are_labels), frames_and_channels(shape)
    contents = " of ".join([f"{frames} time points"] * (frames > 1) + [f"{channels} channels"] * (channels > 1))
    if extension_of(path) == ".seg.nrrd" and frames * channels > 1:
        limit, other = "a .seg.nrrd file holds the labels of one volume", ".nrrd"
    elif found == MGH and frames > 1 and channels > 1:
        limit, other = "FreeSurfer's format has one axis for either time or channels", ".nii.gz"
    else:
        return
    raise OutputError(f"Cannot write {str(path)!r}: {limit}, and the result has {contents}. A {other} file holds it.")


def write_file(path: Path, volume: Volume, overwrite: bool) -> None:
    """Write the volume in the format that the name ends in. The caller holds the lock on the path."""
    check_holds(path, volume.data.shape, are_labels := volume.label_names is not None)
    if (found := output_format(path, are_labels)) == ZARR:
        with PartialZarr(path) as partial:
            partial.publish(volume, overwrite)
    else:
        with atomic_write(path, overwrite=overwrite) as temporary:
            found.load().write(temporary, volume)
