"""Where an NRRD or MetaImage file keeps its voxels, which ITK does not tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from voxelith.errors import VolumeError

_LONGEST_LINE = 1 << 20
_ENCODINGS = {"raw": "plain", "gz": "deflated", "gzip": "deflated", "ascii": "text", "txt": "text", "text": "text"}


@dataclass(frozen=True)
class Voxels:
    file: Path
    offset: int  # or -1, if they end where the file does
    encoding: str
    byte_order: str


def _lines(path: Path) -> Iterator[tuple[str, int]]:
    """Each with the place where it ends."""
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            yield line.decode(errors="surrogateescape").strip(), file.tell()


def nrrd_header(path: Path) -> tuple[dict[str, str], Voxels]:
    lines, fields = _lines(path), {}
    magic, end = next(lines, ("", 0))
    if not magic.startswith("NRRD"):
        raise VolumeError("is not an NRRD file")
    for line, end in lines:  # noqa: B007
        if not line:
            break
        name, _, value = line.partition(": ")
        fields[name.lower().replace(" ", "")] = value.strip()
    encoding, skipped = _ENCODINGS.get(fields.get("encoding", "").lower()), int(fields.get("byteskip", 0))
    if not encoding or int(fields.get("lineskip", 0)) or (skipped and encoding != "plain"):
        raise VolumeError(
            "is truncated, or its voxels are not plain, gzip or text. Save it with one of those encodings"
        )
    file, start = (path.parent / fields["datafile"], 0) if "datafile" in fields else (path, end)
    byte_order = ">" if fields.get("endian", "").lower() == "big" else "<"
    return fields, Voxels(file, -1 if skipped < 0 else start + skipped, encoding, byte_order)


def meta_header(path: Path) -> tuple[dict[str, str], Voxels]:
    fields: dict[str, str] = {}

    def is_true(name: str, default: str = "") -> bool:
        return fields.get(name, default)[:1] in ("T", "t", "1")

    for line, end in _lines(path):
        name, equals, value = (part.strip() for part in line.partition("="))
        if line and not equals:
            break
        fields[name] = value
        if name == "ElementDataFile":
            file, start = (path, end) if value.upper() == "LOCAL" else (path.parent / value, 0)
            encoding = "deflated" if is_true("CompressedData") else "plain" if is_true("BinaryData", "T") else "text"
            is_big = is_true("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", ""))
            return {}, Voxels(file, int(fields.get("HeaderSize", 0)) or start, encoding, ">" if is_big else "<")
    raise VolumeError("is not a MetaImage file, or is truncated")
