"""Makes glibc reuse the train step's scratch memory."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def reuse_freed_memory() -> None:
    """Call it before JAX starts its threads. It holds for the whole process.

    XLA's CPU backend allocates its scratch buffer anew at every step. By default glibc maps and
    unmaps so large a block each time, and the page faults take up to a quarter of the step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Only the main arena can hold blocks over 64 MB.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
