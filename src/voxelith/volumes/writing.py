"""Writes a volume to a file, in the format that its name ends in. The file appears whole or not at all."""

from pathlib import Path

from voxelith.errors import OutputError
from voxelith.system.files import atomic_write, check_writable
from voxelith.volumes.formats import FORMATS, WRITTEN, ZARR, Format, extension_of
from voxelith.volumes.partial_zarr import PartialZarr
from voxelith.volumes.volume import Volume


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


def write_file(path: Path, volume: Volume, overwrite: bool) -> None:
    """Write the volume in the format that the name ends in. The caller holds the lock on the path."""
    if (found := output_format(path, volume.label_names is not None)) == ZARR:
        with PartialZarr(path) as partial:
            partial.publish(volume, overwrite)
    else:
        with atomic_write(path, overwrite=overwrite) as temporary:
            found.load().write(temporary, volume)
