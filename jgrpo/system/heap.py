"""Keeping freed memory in glibc's heap. With another C library, nothing happens.

XLA's CPU back end allocates its buffers anew in each call. If they come from memory that the
process has kept, the kernel need not zero those pages every time.
"""

import ctypes
import functools
import platform

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_SLACK = 2**28
_NEW_PAGES = 2**23  # In bytes.

_end_at_last_trim = 0


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.CDLL(None)
    library.sbrk.restype, library.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    return library


def keep_freed_memory() -> None:
    if glibc := _glibc():
        for option, value in [(_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)]:
            glibc.mallopt(option, value)


def trim_if_grown() -> None:
    """Returns freed memory to the OS if the heap has grown by `_SLACK` since the last trim.

    The heap grows when a small allocation splits the gap that a large buffer used to fill. The rest
    of that gap would stay resident, and over a run such gaps add up.
    """
    global _end_at_last_trim
    if (glibc := _glibc()) and (end := glibc.sbrk(0)) > _end_at_last_trim + _SLACK:
        glibc.malloc_trim(0)
        _end_at_last_trim = end


def resident() -> int:
    return psutil.Process().memory_info().rss


def trim_if_touching_more(before: int) -> None:
    """Returns freed memory to the OS if programs that have just started are touching new pages.

    Their buffers have then missed the gaps that the last ones left. glibc asks for a few spare
    bytes to align a buffer, and a thread's cache may have kept those. `before` is from `resident`.
    """
    global _end_at_last_trim
    if (glibc := _glibc()) and resident() > before + _NEW_PAGES:
        glibc.malloc_trim(0)
        _end_at_last_trim = glibc.sbrk(0)
