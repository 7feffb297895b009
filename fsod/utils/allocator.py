"""glibc malloc tuning. By default, glibc unmaps each large freed block, and the next tensor page-faults it in again."""

import ctypes
import mmap
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil

from fsod.utils.threads import SharedContext

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_MAX_DYNAMIC_THRESHOLD_BYTES = 32 * 2**20  # glibc's upper bound for its dynamic mmap threshold
_MAX_RESERVED_BYTES = 6 * 2**30


def raise_mmap_threshold() -> None:
    """Free one large block, so that glibc's dynamic threshold keeps smaller blocks on the heap."""
    np.empty(_MAX_DYNAMIC_THRESHOLD_BYTES - 2**20, np.uint8)


@SharedContext
@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep all freed memory on the heap, in huge pages, and release it on exit. It has no effect without glibc."""
    if platform.libc_ver()[0] != "glibc" or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    size_bytes = ctypes.c_size_t(min(_MAX_RESERVED_BYTES, psutil.virtual_memory().available // 2))
    if address := libc.malloc(size_bytes):  # untouched pages use no physical memory
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size_bytes, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
    try:
        yield
    finally:
        # mallopt has disabled the dynamic thresholds, so set the values that they converge to.
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_DYNAMIC_THRESHOLD_BYTES)
        libc.malloc_trim(0)
