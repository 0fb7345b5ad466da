"""Memory settings for a process that trains."""

import ctypes
import os
import platform

DEVICE_MEMORY_SHARE = 0.9  # The rest is for CUDA and NCCL.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_allocators() -> None:
    """Call it before JAX starts its threads. It holds for the whole process.

    JAX would use only three quarters of a GPU's memory. On a CPU it allocates its scratch buffer
    anew at every step; glibc would map and unmap so large a block each time, and the page faults
    take up to a quarter of the step.
    """
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(DEVICE_MEMORY_SHARE))
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Only the main arena can hold blocks over 64 MB.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
