"""Files and folders that operating systems, archivers and network drives leave beside a user's data."""

from pathlib import Path

_NAMES = {
    *("__macosx", "icon\r", "network trash folder", "temporary items"),  # macOS
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "recycler", "system volume information"),  # Windows
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot", "dfsrprivate"),  # servers
    *("ehthumbs_vista.db", "recycled", "found.000", "found.001", "msocache"),  # Windows, on older disks
    *("@tmp", "@sharebin", "@sharesnap", "@transcode", "thevolumesettingsfolder"),  # Synology, QNAP and netatalk
    "lost+found",
}
_PREFIXES = (".", "~$")  # hidden files, and the locks of office programs
_SUFFIXES = (":zone.identifier", "\uf03azone.identifier", "@synoeastream", "@synoresource")  # streams, saved as files


def is_litter(path: Path) -> bool:
    """Tell by its name alone whether an entry of a folder should be passed over without a word."""
    name = path.name.lower()
    return name in _NAMES or name.startswith(_PREFIXES) or name.endswith(_SUFFIXES)
