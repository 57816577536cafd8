"""Finds the folders in which Linux's control groups keep a container's limits, in versions 1 and 2.

/proc/self/cgroup gives this process's group in each hierarchy, and /proc/self/mountinfo says where that is mounted.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def control_groups(root: Path, controller: str) -> list[Path]:
    """Return the folders of this process's group for a controller, and of the groups above it. Some may not exist."""
    folders = []
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path)
        places = list(_mounted_places(root, controller if controllers else None, group))
        for mount, inner in places or _usual_places(root, controllers, group):
            folders += [(mount / level).resolve() for level in (inner, *inner.parents)]
    return list(dict.fromkeys(folders))


def _mounted_places(root: Path, controller: str | None, group: PurePosixPath) -> Iterator[tuple[Path, PurePosixPath]]:
    """Yield each mount that shows the group, with the group's path inside it. Version 2 has no `controller`."""
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        is_version_1 = file_system[0] == "cgroup" and controller in file_system[-1].split(",")
        if is_version_1 if controller else file_system[0] == "cgroup2":
            top, mount_point = map(_unescaped, mount[3:5])  # A container mounts only its own part of the hierarchy.
            if group.is_relative_to(top):
                yield root / mount_point.lstrip("/"), group.relative_to(top)


def _usual_places(root: Path, controllers: str, group: PurePosixPath) -> list[tuple[Path, PurePosixPath]]:
    """Return the conventional mounts. Controllers that share one are named in any order, or each has a link to it."""
    names = controllers.split(",")
    folders = (controllers, ",".join(sorted(names)), *names)
    return [(root / "sys/fs/cgroup" / folder, group.relative_to(group.anchor)) for folder in folders]


def _unescaped(path: str) -> str:
    """Undo the octal escapes, such as \\040 for a space, in a path of the mount table."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _lines(path: Path) -> list[str]:
    try:
        return list(map(os.fsdecode, path.read_bytes().splitlines()))
    except OSError:
        return []
