"""A Zarr store that corrects the metadata of version 2 arrays as it is read, so that the zarr library accepts it."""

import json
import os
import re
from pathlib import Path
from typing import Any

from zarr.storage import LocalStore

_SINGLE_BYTE = re.compile(r"[<>]([biu]1)")
_FLAT_CHUNK = re.compile(r"\d+(\.\d+)+")


class ReadingStore(LocalStore):
    """A store for reading what other programs wrote. The files themselves are never changed."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None or Path(key).name != ".zarray":
            return found
        metadata = json.loads(found.to_bytes())
        # The specification lets a single byte have a byte order and the filters be an empty list. The library does not.
        if single_byte := _SINGLE_BYTE.fullmatch(str(metadata.get("dtype"))):
            metadata["dtype"] = f"|{single_byte[1]}"
        metadata["filters"] = metadata.get("filters") or None
        metadata["dimension_separator"] = _separator((self.root / key).parent, metadata.get("dimension_separator"))
        return type(found).from_bytes(json.dumps(metadata).encode())


def _separator(folder: Path, announced: str | None) -> str:
    """Return what separates the indices in the names of an array's chunks, going by the chunks that are there.

    OME-Zarr has nested them in folders since its version 0.2, which is older than the key that announces it. Under the
    wrong separator no chunk is found, and the whole array silently has its fill value.
    """
    expected = found = announced or "."
    with os.scandir(folder) as entries:
        for entry in entries:
            is_nested = entry.name.isdecimal() and entry.is_dir()
            if (is_nested or _FLAT_CHUNK.fullmatch(entry.name)) and (found := "/" if is_nested else ".") == expected:
                break
    return found
