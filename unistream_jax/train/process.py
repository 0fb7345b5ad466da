"""Settings of the whole process: memory, logging and SIGTERM."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from unistream_jax.train.hosts import has_tpus

DEVICE_MEMORY_SHARE = 0.9  # The rest is for CUDA and NCCL.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is WSL's.


def prepare_process() -> None:
    """Sets up a process that does nothing but train. Call it before JAX starts."""
    tune_allocators()
    _quiet_failed_requests()


def tune_allocators() -> None:
    """Tunes JAX's and glibc's allocators for good. Call it before JAX starts its threads.

    JAX would use only three quarters of a GPU's memory. On a CPU it allocates its scratch buffer
    anew at every step; glibc would map and unmap so large a block each time, and the page faults
    take up to a quarter of the step. So there, malloc gets one arena and never gives memory back.
    That would make an accelerator's input threads queue.
    """
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(DEVICE_MEMORY_SHARE))
    if platform.libc_ver()[0] == "glibc" and _trains_on_cpu():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Only the main arena can hold blocks over 64 MB.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_free_memory() -> None:
    """Gives the gaps in malloc's heap back, which a stage's large arrays may never fill."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _trains_on_cpu() -> bool:
    """Tells without asking JAX, which would start its back end."""
    if named := jax.config.values["jax_platforms"]:
        return named.split(",")[0] == "cpu"
    return not (has_tpus() or (any(map(Path.exists, _GPU_DRIVERS)) and find_spec("jax_plugins")))


@functools.cache  # A second call would wrap the hook again.
def _quiet_failed_requests() -> None:
    """Keeps a failed save or restore to one message.

    Orbax closes its event loop at the first failure. Each request that was under way then prints a
    traceback: from TensorStore's callback, or from asyncio when the task is collected.
    """
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        code = getattr(event.object, "cr_code", None)
        from_orbax = code is not None and "orbax" in code.co_filename
        if not from_orbax and str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others
    warnings.filterwarnings("ignore", "coroutine '(_read_array|async_serialize).* never awaited")
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
    logging.getLogger("absl").addFilter(
        lambda record: record.levelno < logging.ERROR or "orbax" not in record.pathname
    )


@contextlib.contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python allows no handler.
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
