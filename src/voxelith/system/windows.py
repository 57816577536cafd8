"""The calls of Windows that Python has no function for. Any system can import this module, but not call it."""

import ctypes
import locale
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

_THIS_PROCESS = c_void_p(-1)
_MEM_RESET, _PAGE_READWRITE = 0x80000, 4
_RELATION_CORE, _RELATION_CACHE = 0, 2
_CTRL_CLOSE_EVENT = 2
_OWN_LOCALE = 1  # _ENABLE_PER_THREAD_LOCALE
_GROUP_SIZE = 64  # Windows numbers its CPUs within groups of at most so many.

_ConsoleHandler = ctypes.CFUNCTYPE(c_int, c_uint32)
_library = cache(ctypes.CDLL)


class Core(NamedTuple):
    cpus: frozenset[int]
    speed_class: int  # It is higher for faster cores, and 0 for all if they are alike.


class Cache(NamedTuple):
    cpus: frozenset[int]
    level: int
    size: int


def cores() -> list[Core]:
    """Return the physical cores, each from a PROCESSOR_RELATIONSHIP."""
    return [Core(_cpus(record[24:]), record[1]) for record in _records(_RELATION_CORE)]


def caches() -> list[Cache]:
    """Return the caches, each from a CACHE_RELATIONSHIP."""
    return [Cache(_cpus(record[32:]), *struct.unpack_from("<B3xI", record)) for record in _records(_RELATION_CACHE)]


def _cpus(group_affinity: bytes) -> frozenset[int]:
    mask, group = struct.unpack_from("<QH", group_affinity)
    return frozenset(group * _GROUP_SIZE + cpu for cpu in range(_GROUP_SIZE) if mask >> cpu & 1)


def _records(relation: int) -> Iterator[bytes]:
    """Yield each record of one kind, without the kind and the length that it begins with."""
    rest = _processor_information(relation)
    while rest:
        (length,) = struct.unpack_from("<4xI", rest)
        yield rest[8:length]
        rest = rest[length:]


@cache
def _processor_information(relation: int) -> bytes:
    ask, size = _library("kernel32").GetLogicalProcessorInformationEx, c_uint32()
    ask(relation, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw[: size.value] if ask(relation, records, byref(size)) else b""


def allowed_cpus() -> frozenset[int]:
    """Return the CPUs that this process may run on. Its mask covers one group, so a full one means them all."""
    own, whole = c_size_t(), c_size_t()
    _library("kernel32").GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(whole))
    if own.value != whole.value:
        return frozenset(cpu for cpu in range(_GROUP_SIZE) if own.value >> cpu & 1)
    return _all_cpus()


@cache
def _all_cpus() -> frozenset[int]:
    return frozenset(cpu for core in cores() for cpu in core.cpus)


def committable_bytes() -> int | None:
    """Return how much more this process may allocate. Windows sets memory or its page file aside for every byte."""
    status = (c_uint64 * 8)(64)  # A MEMORYSTATUSEX begins with its size, and ullAvailPageFile is its fifth word.
    return int(status[4]) if _library("kernel32").GlobalMemoryStatusEx(status) else None


def discard_pages(start: int, size: int) -> None:
    """Give pages of memory back to the system, with their contents."""
    _reset(start, size)
    _trim(start, size)


def release_file_pages(start: int, size: int) -> None:
    """Take the pages of a mapped file out of this process's working set. Their contents are kept."""
    if hasattr(_library("ntdll"), "wine_get_version"):
        _reset(start, size)  # Wine trims nothing. It unmaps a file's pages on a reset, which Windows would refuse.
    else:
        _trim(start, size)


def _reset(start: int, size: int) -> None:
    _library("kernel32").VirtualAlloc(c_void_p(start), c_size_t(size), _MEM_RESET, _PAGE_READWRITE)


def _trim(start: int, size: int) -> None:
    """Unlocking pages that are not locked reports an error, and is documented to take them out of the working set."""
    _library("kernel32").VirtualUnlock(c_void_p(start), c_size_t(size))


@contextmanager
def c_runtime_in_utf8() -> Iterator[None]:
    """Make the C runtime take paths as UTF-8 within the block, on this thread alone."""
    runtime = _library("ucrtbase")
    runtime.setlocale.restype = ctypes.c_char_p
    sharing, earlier = runtime._configthreadlocale(_OWN_LOCALE), runtime.setlocale(locale.LC_CTYPE, None)
    runtime.setlocale(locale.LC_CTYPE, b".UTF8")
    try:
        yield
    finally:
        runtime.setlocale(locale.LC_CTYPE, earlier)
        runtime._configthreadlocale(sharing)


@contextmanager
def on_console_closing(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` on a new thread if the console is closed during the block. Its return ends the process."""

    def handle(event: int) -> bool:
        if event == _CTRL_CLOSE_EVENT:
            action()
        return False

    handler, install = _ConsoleHandler(handle), _library("kernel32").SetConsoleCtrlHandler
    install(handler, True)
    try:
        yield
    finally:
        install(handler, False)
