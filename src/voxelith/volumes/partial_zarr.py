"""Writes a Zarr result so that a run can be resumed.

The result grows in a folder beside its destination, and moves there when it is whole. That folder holds the array, and
`run.json`, which says what is being computed. Each chunk is written in one step, empty ones too, so the chunks that
exist are the record of what is done.
"""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from voxelith.errors import OutputError
from voxelith.shapes.dtypes import DType
from voxelith.system.files import (
    atomic_write,
    check_absent,
    is_zarr,
    move,
    new_folder,
    patiently,
    predates_boot,
    real_path,
    remove,
    writing,
)
from voxelith.volumes.arrays.boxes import Box, cut, whole
from voxelith.volumes.arrays.scratch import PREFIX, writing_scratch
from voxelith.volumes.formats import ZARR, extension_of
from voxelith.volumes.litter import is_litter
from voxelith.volumes.volume import Volume

_RECORD_VERSION = 1
_OWN_NAMES = re.compile(r"lock|run\.json|array-[0-9a-f]{16}|(replaced|result)-\w{8}")  # Version 0.1 had a lock.


def partial_folder(path: Path) -> Path:
    """Return the folder in which the result for this path grows."""
    target = real_path(path)
    return target.with_name(f"{target.name}.partial")


@dataclass(frozen=True)
class WrittenChunks:
    """The chunk files of an unfinished array. Called with a box, it tells whether all chunks in the box are written."""

    folder: Path
    shape: tuple[int, ...]

    def __call__(self, box: Box) -> bool:
        corners = (
            [cells.start // n for cells, n in zip(part, self.shape, strict=True)] for part in cut(box, self.shape)
        )
        files = (self.folder.joinpath("c", *map(str, corner)) for corner in corners)
        return all(file.is_file() and file.stat().st_size > 0 for file in files)

    def drop_damaged(self, array: Any) -> None:
        """Delete the chunks that a power cut damaged. Chunks are not flushed, but each has a checksum."""
        for file in (self.folder / "c").rglob("*"):
            if file.is_file() and file.name.isdecimal() and predates_boot(file):
                try:
                    array.blocks[tuple(map(int, file.relative_to(self.folder / "c").parts))]
                except (RuntimeError, ValueError):
                    file.unlink()


@dataclass(frozen=True)
class ScratchRecord:
    """Where a run in stages keeps its scratch files, and the tiling plan that they belong to."""

    plan: str
    working_bytes: int
    folder: str


class PartialZarr:
    """A Zarr result that is being written. The caller holds the lock on its path throughout.

    A run calls `claim`, `outline`, `begin` and `publish` in turn. If it stops before `begin`, it leaves nothing new. A
    volume that is computed already needs only `publish`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._target, self.folder = path, real_path(path), partial_folder(path)
        self._record_path = self.folder / "run.json"
        self._identity: Mapping[str, Any] = {}
        self._stages: ScratchRecord | None = None
        self._is_ome = extension_of(path) == ".ome.zarr"
        self._layout: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._format = ZARR.load()
        self._check_replaceable()
        with writing(self.path):
            self.folder.mkdir(exist_ok=True)
            if not all(_OWN_NAMES.fullmatch(entry.name) or is_litter(entry) for entry in self.folder.iterdir()):
                raise OSError(f"{str(self.folder)!r} is in the way")
        return self

    def _check_replaceable(self) -> None:
        import zarr

        if self._target.exists() and not _is_empty(self._target):
            try:
                node = zarr.open(self._target, mode="r")
                if isinstance(node, zarr.Group) and not (self._is_ome and self._format.is_own_image(node)):
                    raise TypeError("a group may hold other data")
            except (OSError, ValueError, TypeError, KeyError) as error:
                inside = f" To write inside it, name {str(self.path / 'result.zarr')!r}." * is_zarr(self._target)
                raise OutputError(
                    f"Cannot write {str(self.path)!r}: it exists, and is not a Zarr array.{inside}"
                ) from error

    def __exit__(self, *_: object) -> None:
        if not self._record_path.exists():
            remove(self.folder)

    def recorded(self, name: str) -> Any:
        """Return that part of an unfinished run's identity, or None if there is no such run."""
        try:
            return json.loads(self._record_path.read_bytes())[name]
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def claim(self, identity: Mapping[str, Any], overwrite: bool) -> None:
        """Decide whether to continue an earlier run, whose work is kept if it had this identity.

        If it had another, raise unless `overwrite` allows its work to be dropped.
        """
        self._identity, where = json.loads(json.dumps(identity)), repr(str(self.folder))
        # The array is named after the identity, since a cluster may still be writing the tiles of a killed run.
        digest = hashlib.sha256(json.dumps(self._identity, sort_keys=True).encode()).hexdigest()
        self._array_path = self.folder / f"array-{digest[:16]}"
        self._own_image = self.folder / f"result-{digest[:8]}" / self._target.name  # where OME-Zarr gathers around it
        self._continues = self._record_path.exists()
        try:
            record = json.loads(self._record_path.read_bytes())
            self._stages = ScratchRecord(**record["stages"]) if record.get("stages") else None
            changed = [name for name, value in self._identity.items() if record.get(name) != value]
            reason = f"its {' and '.join(changed)} changed" if changed else None
            reason = reason if record["version"] == _RECORD_VERSION else "a later version of Voxelith began it"
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            reason = "its record is damaged"
        if self._continues and reason and not overwrite:
            raise OutputError(f"Cannot continue the unfinished run in {where}: {reason}. --overwrite starts afresh.")
        if not reason and (level := self._own_image / "0").is_dir() and not self._array_path.exists():
            with writing(self.path):  # The run stopped between moving its array into the image, and moving the image.
                move(level, self._array_path)
        self._continues &= not reason and _can_open(self._array_path)

    @property
    def stages(self) -> ScratchRecord | None:
        """The scratch record of the run that this one continues, if there is one."""
        return self._stages if self._continues else None

    def outline(
        self, shape: tuple[int, ...], dtype: DType, spatial: int, *, chunks: tuple[int, ...] | None = None
    ) -> Any:
        """Return an empty array in memory with the result's shape and chunks, for planning the tiles.

        `chunks` replaces the default of a new run, and a pyramid keeps to `writing_bytes` if they have at most 2^20
        voxels. A run that continues keeps the chunks that it has.
        """
        import zarr

        chunks = chunks or self._format.chunks_for(shape, spatial)
        if self._continues:
            chunks = zarr.open_array(self._array_path, mode="r").chunks
        self._layout = {"shape": shape, "dtype": dtype, "chunks": chunks}
        self.chunks = WrittenChunks(self._array_path, chunks)
        return zarr.create_array({}, **self._layout)

    def begin(self) -> Any:
        """Create the array on disk, or reopen the earlier run's, and return it for writing."""
        import zarr

        with writing(self.path):
            if not self._continues:
                self._drop_scratch()
                self._record_path.unlink(missing_ok=True)
                for earlier in self.folder.glob("array-*"):
                    patiently(partial(shutil.rmtree, earlier))
                self._format.create(self._array_path, **self._layout)
                self._write_record()
            array = zarr.open_array(self._array_path, mode="r+")
            self.chunks.drop_damaged(array)
            return array.with_config({"write_empty_chunks": True})

    def scratch_folder(self, plan: str, working_bytes: int, parent: Path) -> Path:
        """Return the run's scratch folder. It outlives a run that stops, and moves if `parent` has changed since."""
        if self._stages and (self._stages.plan != plan or not Path(self._stages.folder).is_dir()):
            self._drop_scratch()
        if not self._stages or Path(self._stages.folder).parent != parent:
            with writing_scratch(parent):
                folder = new_folder(parent, PREFIX)
                for array in self._scratch_arrays():
                    shutil.move(array, folder)
            self._drop_scratch()
            self._stages = ScratchRecord(plan, working_bytes, str(folder))
            self._write_record()
        return Path(self._stages.folder)

    def check_complete(self) -> None:
        if not self.chunks(whole(self._layout["shape"])):
            raise OutputError(f"Chunks are missing from {str(self.folder)!r}. Start the run again to compute them.")

    def publish(self, volume: Volume, overwrite: bool, is_own: bool = False) -> None:
        """Move the result to its path. `is_own` says that the volume's voxels are in the run's array already."""
        self._check_replaceable()
        with writing(self.path):
            self._drop_scratch()
            for earlier in self.folder.glob("result-*"):
                patiently(partial(shutil.rmtree, earlier))
            for left in self.folder.glob("array-*/**/*.partial"):  # from a process that was killed as it wrote
                left.unlink()
            replaced = self._new_place("replaced-")
            staged = (self._own_image if self._is_ome else self._array_path) if is_own else self._new_place("result-")
            self._format.write(staged, volume, self._is_ome, self._array_path if is_own else None)
            try:
                if not overwrite:
                    check_absent(self.path)  # If an array appears after this, the rename fails.
                elif self._target.exists():
                    move(self._target, replaced)
                move(staged, self._target)
            finally:
                if replaced.exists() and not self._target.exists():
                    move(replaced, self._target)
            if self._layout:
                patiently(self._record_path.unlink)

    def _new_place(self, prefix: str) -> Path:
        return new_folder(self.folder, prefix, is_private=False) / self._target.name

    def _scratch_arrays(self) -> list[Path]:
        """Return the run's scratch arrays. Names are checked, so that an edited record cannot lead to other files."""
        is_ours = self._stages and Path(self._stages.folder).name.startswith(PREFIX)
        return list(Path(self._stages.folder).glob("[0-9]*.[0-9]*")) if self._stages and is_ours else []

    def _drop_scratch(self) -> None:
        for array in self._scratch_arrays():
            remove(array)
        if self._stages:
            with suppress(OSError):
                Path(self._stages.folder).rmdir()
        self._stages = None

    def _write_record(self) -> None:
        record = {"version": _RECORD_VERSION, **self._identity, "stages": self._stages and asdict(self._stages)}
        with atomic_write(self._record_path) as temporary:
            temporary.write_text(json.dumps(record, indent=2))


def _can_open(folder: Path) -> bool:
    import zarr

    try:
        zarr.open_array(folder, mode="r")
    except (OSError, ValueError):
        return False
    return True


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and next(folder.iterdir(), None) is None
