"""Lets one job at a time use a work folder."""

import contextlib
import fcntl
import itertools
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from unistream_jax.errors import TransientError, UserError
from unistream_jax.folders import not_ours
from unistream_jax.locations import is_remote
from unistream_jax.progress import say

RENEWAL_SECONDS = 10.0
_MISSED_RENEWALS = 6
_LOCK = ".lock"
_LEASE = re.compile(r"[0-9a-f]{32}|\w+ \d+")  # The owner, and then the count of renewals.


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Holds a folder's lock. That of a killed job ends with it, or in a bucket a minute later."""
    workdir.mkdir(parents=True, exist_ok=True)
    with (_lease if is_remote(workdir) else _file_lock)(workdir / _LOCK):
        yield


def remove_lock(workdir: Path) -> None:
    """Removes the lock's file, which on a disk is empty. In a bucket it removes itself."""
    if not is_remote(lock := workdir / _LOCK) and lock.is_file() and not lock.stat().st_size:
        lock.unlink(missing_ok=True)


def _in_use(lock: Path) -> UserError:
    return UserError(f"{lock.parent}: another run is using this work folder")


@contextlib.contextmanager
def _file_lock(lock: Path) -> Iterator[None]:
    with lock.open("a") as file:  # A user's file of this name keeps its content.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(lock) from None
        yield


@contextlib.contextmanager
def _lease(lock: Path) -> Iterator[None]:
    """The holder rewrites the file as a sign of life, which needs no agreement on the time."""

    def read() -> str:
        try:
            return lock.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""

    if found := read():
        if not _LEASE.fullmatch(found):
            raise not_ours(lock)
        say(f"{lock.parent}: waiting to see whether the run that held it is alive")
        for _ in range(_MISSED_RENEWALS):
            time.sleep(RENEWAL_SECONDS)
            if read() not in (found, ""):
                raise _in_use(lock)
    owner = uuid.uuid4().hex
    lock.write_text(owner)
    time.sleep(RENEWAL_SECONDS / 3)  # Of two jobs that start together, the later writer stays.
    if read() != owner:
        raise _in_use(lock)
    done = threading.Event()

    def renew() -> None:
        for count in itertools.count():
            if done.wait(RENEWAL_SECONDS):
                return
            with contextlib.suppress(OSError, TransientError):  # The next one may get through.
                if not read().startswith(owner):
                    say(f"error: {lock.parent}: another run has taken this work folder over")
                    os._exit(1)
                lock.write_text(f"{owner} {count}")

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(OSError, TransientError):  # The lease then runs out by itself.
            lock.unlink()
