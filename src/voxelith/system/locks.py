"""Locks that let only one run at a time write an output, be it a process or a thread.

A lock is a hidden file beside the output. The operating system frees it when its process dies, so the file that a
killed run leaves is in nobody's way, and the next run removes it.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from voxelith.errors import OutputError
from voxelith.system.files import KEEPS_OPEN_FILES, TEMPORARIES, hidden_beside, real_path, remove_temporary, writing

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}  # as Lustre, NFS and SMB may answer
_LEASE_SECONDS = 10.0
_ANY_USER = 0o666  # In a shared folder, the next run may be a colleague's.


@contextmanager
def locked(*outputs: Path | None) -> Iterator[None]:
    """Hold the outputs for the block, or raise `OutputError` if another run holds one. None stands for no output."""
    import filelock  # It is slow to import.

    with ExitStack() as stack:
        for output in filter(None, outputs):
            with writing(output):
                if not real_path(output).parent.is_dir():
                    raise OSError(errno.ENOENT, f"The folder {str(output.parent)!r} does not exist")
                try:
                    _acquire(output, stack)
                except filelock.Timeout:
                    raise OSError(errno.EBUSY, "Another run is writing it") from None
        yield


def remove_stale_locks(*outputs: Path | None) -> None:
    """Remove the locks that a killed run left on outputs that need no more writing."""
    for output in filter(None, outputs):
        if any(os.path.lexists(hidden_beside(output, suffix)) for suffix in ("lock", "lease")):
            with suppress(OutputError), locked(output):
                pass


def _acquire(output: Path, stack: ExitStack) -> None:
    import filelock

    path = hidden_beside(output, "lock")
    try:
        stack.enter_context(filelock.FileLock(path, timeout=0, mode=_ANY_USER, fallback_to_soft=False))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        remove_temporary(path)
        # Without the system's locks, the holder renews a lease, and one that nobody renews in time is taken over.
        lease = filelock.SoftFileLease(hidden_beside(output, "lease"), lease_duration=_LEASE_SECONDS)
        stack.enter_context(lease.acquire(timeout=1.2 * _LEASE_SECONDS))
    else:
        # The file goes before it is unlocked, since afterwards it may be another run's. Windows refuses to remove an
        # open file, and there filelock removes it.
        if not KEEPS_OPEN_FILES:
            TEMPORARIES.add(path)
            stack.callback(remove_temporary, path)
