"""The size of the CPU's caches."""

from contextlib import suppress
from pathlib import Path


def second_level_bytes(root: Path = Path("/")) -> int | None:
    """Return one core's share of its second-level cache, or None if the system does not say.

    It is the first core's, even where cores differ, so that every process on a machine makes the same plans.
    """
    core = root / "sys/devices/system/cpu/cpu0"
    with suppress(OSError, ValueError, ZeroDivisionError):
        for cache in core.glob("cache/index*"):
            if int((cache / "level").read_text()) == 2:
                cores = _count(cache / "shared_cpu_map") // _count(core / "topology/thread_siblings")
                return (int((cache / "size").read_text().strip().removesuffix("K")) << 10) // max(cores, 1)
    return None


def _count(mask: Path) -> int:
    """Count the CPUs in one of Linux's hexadecimal masks."""
    return int(mask.read_text().replace(",", ""), 16).bit_count()
