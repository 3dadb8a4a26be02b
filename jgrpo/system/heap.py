"""Keeping freed memory in glibc's heap. With another C library, nothing happens.

XLA's CPU back end allocates its buffers anew in each call. If they come from memory that the
process has kept, the kernel need not zero those pages every time.
"""

import contextlib
import ctypes
import functools
import mmap
import platform
import threading
import time
from collections.abc import Iterator

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_SLACK = 2**28
_UNDER_WAY = 0.2  # The seconds after which a running program has its buffers.
_NEW_PAGES = 2**23  # If it has touched this many new bytes by then, a buffer has moved.
_SHORTAGE = 0.25  # Memory is short once less than this share of it is available.
_POLL = 0.1  # Seconds between looks at that.

_end_at_start = _end_at_last_trim = 0


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.CDLL(None)
    library.sbrk.restype, library.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    library.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    return library


def keep_freed_memory() -> None:
    global _end_at_start
    if glibc := _glibc():
        for option, value in [(_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)]:
            glibc.mallopt(option, value)
        if not _end_at_start:
            _end_at_start = glibc.sbrk(0)
            # A thread started any earlier would get a second arena, which XLA's would then share.
            threading.Thread(target=_trim_in_shortages, args=(glibc,), daemon=True).start()


def _trim_in_shortages(glibc: ctypes.CDLL) -> None:
    """Returns freed memory to the OS whenever the process grows while memory is short.

    Within one step, a large model's programs can leave gaps that add up to as much as they use.
    """
    process, lowest = psutil.Process(), 0
    while True:
        time.sleep(_POLL)
        memory, resident = psutil.virtual_memory(), process.memory_info().rss
        lowest = min(lowest, resident)
        if memory.available < _SHORTAGE * memory.total and resident > lowest + _SLACK:
            glibc.malloc_trim(0)
            lowest = process.memory_info().rss


def trim_if_grown() -> None:
    """Returns freed memory to the OS if the heap has grown by `_SLACK` since the last trim.

    The heap grows when a small allocation splits the gap that a large buffer used to fill. The rest
    of that gap would stay resident, and over a run such gaps add up.
    """
    global _end_at_last_trim
    if (glibc := _glibc()) and (end := glibc.sbrk(0)) > _end_at_last_trim + _SLACK:
        glibc.malloc_trim(0)
        _end_at_last_trim = end


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """For programs with large buffers. If they touch new memory, they get the old buffers' pages.

    A buffer often misses the gap that the last one left: glibc wants a few spare bytes to align it,
    and a thread's cache may have kept those. Huge pages make moving a GiB nine times as fast.
    """
    process = psutil.Process()
    before = process.memory_info().rss

    def recycle() -> None:
        global _end_at_last_trim
        has_moved = process.memory_info().rss > before + _NEW_PAGES
        if has_moved and _end_at_start and (glibc := _glibc()):
            glibc.malloc_trim(0)
            _end_at_last_trim = glibc.sbrk(0)
            start = _end_at_start + -_end_at_start % mmap.PAGESIZE
            glibc.madvise(start, max(0, _end_at_last_trim - start), mmap.MADV_HUGEPAGE)

    timer = threading.Timer(_UNDER_WAY, recycle)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
