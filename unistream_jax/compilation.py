"""Shortens the wait for compiled programs: faster tracing, and a cache on disk."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from unistream_jax.errors import TransientError
from unistream_jax.folders import remove_if_empty, remove_own, write_whole
from unistream_jax.locations import link_file

IN_CONTAINER = "UNISTREAM_CONTAINER"  # The image sets this variable.
_DIRECTORY, _MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_COPY_SECONDS = 20
_ENTRY = "-cache"  # How the names of JAX's entries end.


def call_on_large_stack(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that traces a large program, with a megabyte of stack set aside.

    CPython maps its stack in chunks of 16 KB, and unmaps each as soon as it is empty. Tracing
    crosses their edges so often that the page faults take a tenth of its time.
    """
    return function(*arguments)


# A frame of just over 1 MB gets a chunk of 2 MB, and the calls below it use the rest.
call_on_large_stack.__code__ = call_on_large_stack.__code__.replace(co_stacksize=(1 << 17) + 1)


def _own_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unistream" / "xla"


class _CacheScope:
    """JAX's cache settings are global, so the first block to start sets them for all threads."""

    def __init__(self) -> None:
        self._lock, self._blocks = threading.RLock(), set[object]()
        self._replaced: dict[str, Any] = {}
        self._compiled = False

    def enter(self, block: object) -> None:
        with self._lock:
            self._blocks.add(block)
            if not self._replaced and getattr(jax.config, _DIRECTORY) is None:
                jax.monitoring.register_event_listener(self._note)
                self._replaced = {_DIRECTORY: None, _MIN_SECONDS: getattr(jax.config, _MIN_SECONDS)}
                jax.config.update(_DIRECTORY, str(_own_cache()))
                jax.config.update(_MIN_SECONDS, 0.2)

    def exit(self, block: object) -> None:
        with self._lock:
            self._blocks.discard(block)
            if self._blocks or not self._replaced:
                return
            while self._replaced:
                jax.config.update(*self._replaced.popitem())
            jax.monitoring.unregister_event_listener(self._note)
            # JAX keeps a cache open once it has used it. Closing it logs a line, so not every step.
            if self._compiled:
                self._compiled = False
                reset_cache()

    def _note(self, event: str, **_: Any) -> None:
        self._compiled |= event.startswith("/jax/compilation_cache/")


_SCOPE = _CacheScope()


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keeps what a block or a decorated function compiles in `~/.cache/unistream/xla`.

    Blocks may nest and overlap between threads. JAX's settings are restored when the last one ends.
    A cache that the user has set up, as with `JAX_COMPILATION_CACHE_DIR`, is left alone.
    """
    block = object()
    try:
        _SCOPE.enter(block)
        yield
    finally:
        _SCOPE.exit(block)


@contextlib.contextmanager
def cache_kept_in(folder: Path, writes: bool) -> Iterator[None]:
    """Keeps a copy of what the block compiles in `folder`, until a block ends well.

    A restarted container has lost its home folder, and gets the cache back from there. JAX goes on
    using the one in the home folder, which is warm for a new work folder too. The entries are
    machine code, so outside the launcher's containers no folder's are ever read.
    """
    cache = _own_cache()
    if IN_CONTAINER not in os.environ or getattr(jax.config, _DIRECTORY) != str(cache):
        yield
        return
    with _optional():
        for entry in folder.iterdir():
            if not (cache / entry.name).exists():
                write_whole(cache / entry.name, entry.read_bytes())
    if not writes:
        yield
        return
    known, ended = _sizes(cache), threading.Event()

    def copy_new() -> None:
        with _optional():
            # By size too, since JAX may have been in the middle of writing an entry.
            for name, size in _sizes(cache).items() - known.items():
                folder.mkdir(exist_ok=True)
                link_file(cache / name, folder / name)
                known[name] = size

    def keep_copying() -> None:
        while not ended.wait(_COPY_SECONDS):
            copy_new()

    copier = threading.Thread(target=keep_copying, daemon=True)
    copier.start()
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(copier.join)
            stack.callback(ended.set)
            yield
    except BaseException:
        copy_new()
        raise
    with _optional():
        remove_own(folder, f".+{_ENTRY}")
        remove_if_empty(folder)


def _sizes(cache: Path) -> dict[str, int]:
    with _optional():
        return {entry.name: entry.stat().st_size for entry in cache.glob(f"*{_ENTRY}")}
    return {}


def _optional() -> contextlib.AbstractContextManager[None]:
    """Ignores storage errors, since without the copy a job only starts more slowly."""
    return contextlib.suppress(OSError, TransientError)
