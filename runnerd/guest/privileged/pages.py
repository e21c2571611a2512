"""Makes a template's memory cheaper for its children to copy.

A child copies each page when it first writes to it, and that is much of what a short run costs. So the template
arranges for its children to write to fewer pages. All of them write to nearly the same ones, and one system call that
copies those is quicker than a page fault for each.

Nothing here changes what a program computes. On a Python or a kernel that works otherwise, it only gains less.
"""

from __future__ import annotations

import ctypes
import os
import resource
import struct
import sys
from contextlib import suppress

from .. import kernel

_PAGE = resource.getpagesize()
_EXCLUSIVE = 1 << 56  # in an entry of /proc/PID/pagemap: no other process has this page
_MAX_PAGES = 1024  # IOV_MAX

# CPython keeps small objects in pools, each for one size. The first block of a pool comes after its header.
_SMALL_SIZES = range(16, 513, 16)
_POOL_SIZE = 16 * 1024
_POOL_HEADER = 48
_MALLOC_SIZES = (4096, 512, 24)  # the largest first, so that few calls fill the wide gaps
_MAX_BLOCKS = 5000  # that are taken of one size

_MAX_NAMES = 25_000  # more than a template's table has room for
_NAMES_AT_ONCE = 100
_FAULTS_OF_A_REBUILD = 30


def copy(pages: bytes) -> None:
    """Make these pages this process's own. Where that is refused, each is copied when it is written to.

    `pages` is what `copied` has found in another child of the same template.
    """
    with suppress(OSError):
        kernel.rewrite(pages)


def copied(pagemap: int) -> bytes:
    """Return an array of iovecs, with the first byte of each page that a descendant of this process no longer shares.

    `pagemap` is that descendant's file of this name in /proc.
    """
    addresses = []
    for start, end in _writable_ranges():
        entries = struct.iter_unpack("Q", os.pread(pagemap, (end - start) // _PAGE * 8, start // _PAGE * 8))
        addresses += [start + number * _PAGE for number, (entry,) in enumerate(entries) if entry & _EXCLUSIVE]
    return b"".join(struct.pack("PN", address, 1) for address in addresses[:_MAX_PAGES])


def _writable_ranges() -> list[tuple[int, int]]:
    with open("/proc/self/maps", "rb") as maps:
        spans = [words[0].split(b"-") for words in map(bytes.split, maps) if words[1] == b"rw-p"]
    return [(int(start, 16), int(end, 16)) for start, end in spans]


def make_room_for_names() -> None:
    """Have Python rebuild its table of interned names now. If that were nearly full, every child would do it.

    A name takes a place there even after it is gone, and a rebuild shows as many page faults at once.
    """
    if sys.version_info[:2] == (3, 12):  # It never frees such a name.
        return
    for batch in range(_MAX_NAMES // _NAMES_AT_ONCE):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for number in range(_NAMES_AT_ONCE):
            sys.intern(f"{batch} {number}")
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before >= _FAULTS_OF_A_REBUILD:
            return


def fill_gaps() -> None:
    """Use up the free blocks between this process's objects, so that a child's new ones lie together on a few pages."""
    size_to_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
    with suppress(AttributeError):  # Only glibc has `malloc_trim`, and a static Python may not export its allocator.
        malloc, sbrk, malloc_trim, allocate_small = (
            size_to_address((name, ctypes.pythonapi)) for name in ("malloc", "sbrk", "malloc_trim", "PyObject_Malloc")
        )
        for size in _SMALL_SIZES:
            for _ in range(_MAX_BLOCKS):
                if allocate_small(size) % _POOL_SIZE == _POOL_HEADER:  # It has begun a pool, so the others are full.
                    break
        for size in _MALLOC_SIZES:
            malloc_trim(0)  # This joins gaps that touch, and gives back the free end of the heap.
            end_of_heap = sbrk(0)
            for _ in range(_MAX_BLOCKS):
                if malloc(size) + size > end_of_heap:
                    break
