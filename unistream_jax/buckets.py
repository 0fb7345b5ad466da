"""A `gs://` path whose requests are retried and whose listings are never stale."""

import contextlib
import errno
import functools
import glob
import io
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import fsspec
from etils.epath.gpath import PosixGPath

from unistream_jax.errors import TransientError, first_line
from unistream_jax.faults import retried

_READ_AHEAD_BYTES = 1 << 20
_LOGGER = logging.getLogger("gcsfs")

# By default gcsfs keeps a listing for ever, and one host would miss another's new files. Orbax
# makes a client of its own, which only this process-wide default can reach.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


@functools.cache
def _client() -> Any:
    # Zonal buckets leave a file open for appending unless they are told otherwise.
    return fsspec.filesystem("gcs", finalize_on_close=True)


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int


class BucketPath(PosixGPath):
    """A folder exists while it holds a file. A file appears whole or not at all."""

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Raises `OSError` for a lasting fault, as a local path does."""
        # gcsfs logs a traceback for each request that it gives up on, and then raises the error.
        _LOGGER.addFilter(quiet := lambda record: not record.exc_info)
        try:
            return retried(lambda: getattr(_client(), method)(*arguments, **options), self)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except TransientError:
            raise
        except Exception as error:  # gcsfs's `HttpError` and Google's errors are no `OSError`.
            raise OSError(f"{self}: {first_line(error)}") from None
        finally:
            _LOGGER.removeFilter(quiet)

    def _kind(self) -> str | None:
        """The client's own `isfile` and `isdir` answer False to a failed request."""
        try:
            return self._ask("info", str(self))["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> Stat:  # type: ignore[override]
        info = self._ask("info", str(self))
        return Stat(info["size"], int(info["mtime"].timestamp() * 1e9) if "mtime" in info else 0)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def absolute(self) -> Self:
        return self

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since `iterdir` takes a missing folder for an empty one."""

    def entries(self) -> list[tuple[str, bool]]:
        """Returns each name in this folder, and whether it is a folder."""
        try:
            listing = self._ask("ls", str(self), detail=True)
        except FileNotFoundError:
            return []
        prefix = f"{str(self).removeprefix('gs://')}/"
        found = ((x["name"][len(prefix) :].strip("/"), x["type"] == "directory") for x in listing)
        return [entry for entry in found if entry[0]]  # A placeholder lists the folder itself.

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name, _ in self.entries())

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self._ask("cat_file", str(self), start=start, end=stop)

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        self._ask("pipe_file", str(self), data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        return self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))

    def open(self, mode: str = "r", **text_options: Any) -> Any:  # type: ignore[override]
        """Opens a file only for reading, since a stream to a bucket could not be retried."""
        if mode not in ("r", "rt", "rb"):
            raise io.UnsupportedOperation(f"{self}: a file in a bucket is written whole")
        file = io.BufferedReader(_RangeReader(self), _READ_AHEAD_BYTES)
        return file if mode == "rb" else io.TextIOWrapper(file, **text_options)

    def download(self, target: Path) -> None:
        self._ask("get_file", str(self), str(target))

    def fill_from(self, source: Path) -> None:
        """Uploads a local file, or has the service copy one that is in a bucket."""
        self._ask(
            "cp_file" if isinstance(source, BucketPath) else "put_file", str(source), str(self)
        )

    def unlink(self, missing_ok: bool = True) -> None:
        """A missing file is no error, since an attempt whose reply was lost may have removed it."""
        with contextlib.suppress(FileNotFoundError):
            self._ask("rm_file", str(self))

    def rmtree(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask("rm", glob.escape(str(self)), recursive=True)


class _RangeReader(io.RawIOBase):
    """Each read is a request of its own, so a retry loses no position."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        stop = min(self._position + count, self._size)
        data = self._path.read_bytes(self._position, stop) if self._position < stop else b""
        self._position += len(data)
        return data
