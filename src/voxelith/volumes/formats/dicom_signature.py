"""Tells DICOM from other files by its first bytes, without needing pydicom."""

from pathlib import Path

_PREAMBLE_BYTES, _PREFIX = 128, b"DICM"
# Without a preamble, a file begins with its lowest tag: of a network command, of the file's own header, or of group 8
# in either byte order. Modality, (0008,0060), is the last that can come first.
_COMMAND_LENGTH = b"\0\0\0\0\x04\0\0\0"
_FIRST_TAGS = {
    *(bytes([group, 0, element, 0]) for group in (2, 8) for element in range(0x61)),
    *(bytes([0, 8, 0, element]) for element in range(0x61)),
}


def begins_like_dicom(path: Path) -> bool:
    """Tell whether a file has DICOM's prefix or, as older systems and network captures save it, begins with a tag."""
    with path.open("rb") as file:
        head = file.read(_PREAMBLE_BYTES + len(_PREFIX))
    return head[_PREAMBLE_BYTES:] == _PREFIX or head[:4] in _FIRST_TAGS or head.startswith(_COMMAND_LENGTH)
