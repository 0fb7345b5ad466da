"""Folders on this machine or in a `gs://` bucket, behind pathlib's interface."""

import atexit
import contextlib
import functools
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from os import PathLike, fspath
from pathlib import Path
from typing import Any, cast

from unistream_jax.errors import UserError, import_extra


def locate(name: str | PathLike[str]) -> Path:
    """Returns a local or a bucket path. `Path` would turn `gs://` into a folder named `gs:`."""
    text = fspath(name)
    if text.startswith("gs://"):
        import_extra("gcsfs", "gcs", "a gs:// path")
        from unistream_jax.buckets import BucketPath  # Late: local runs do without its libraries.

        if not text.removeprefix("gs://").partition("/")[0]:
            raise UserError(f"{text}: names no bucket")
        return cast(Path, BucketPath(text))
    if text == "-":
        raise UserError("-: a folder or file is needed here, not standard input or output")
    if "://" in text or text.startswith("gs:/"):
        raise UserError(f"{text}: is neither a local path nor a gs:// one")
    return Path(text)


def locate_from(folder: Path, name: str) -> Path:
    """Resolves a name in a manifest, which is a `gs://` URL, absolute, or relative to `folder`."""
    if is_remote(name):
        return locate(name)
    if not is_remote(folder):
        return folder / name
    if name.startswith("/"):
        return Path(name)
    return locate("gs:/" + posixpath.normpath(f"{str(folder).removeprefix('gs:/')}/{name}"))


def is_remote(path: str | Path) -> bool:
    return str(path).startswith("gs://")


def native_name(path: Path) -> str:
    """Returns a name for libraries that open files and buckets by themselves."""
    return str(path if is_remote(path) else path.resolve())


def copy_file(source: Path, target: Path) -> None:
    if is_remote(target):
        cast(Any, target).fill_from(source)
    elif is_remote(source):
        cast(Any, source).download(target)
    else:
        shutil.copyfile(source, target)


def link_file(source: Path, target: Path) -> None:
    """Gives a file a second name. On one file system, that costs no space."""
    if not is_remote(source) and not is_remote(target):
        target.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Another file system.
            return os.link(source.resolve(), target)
    return copy_file(source, target)


def entries(folder: Path) -> list[tuple[str, bool]]:
    """Returns each name in a folder, and whether it is a folder, from one listing."""
    if is_remote(folder):
        return cast(Any, folder).entries()
    with os.scandir(folder) as found:
        return [(entry.name, entry.is_dir()) for entry in found]


def move_folder(source: Path, target: Path) -> None:
    """Renames a folder. In a bucket it is copied file by file, and then removed."""
    if not is_remote(source):
        source.rename(target)
        return

    def copy(folder: Path, to: Path) -> None:
        for name, is_folder in entries(folder):
            (copy if is_folder else copy_file)(folder / name, to / name)

    copy(source, target)
    remove_folder(source)


def remove_folder(folder: Path) -> None:
    if is_remote(folder):
        cast(Any, folder).rmtree()
    else:
        shutil.rmtree(folder)


def scratch_folder() -> Path:
    """Returns a local folder that lasts as long as the process."""
    folder = Path(tempfile.mkdtemp(prefix="unistream-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextlib.contextmanager
def downloaded(path: Path) -> Iterator[Path]:
    """Yields the file on this machine, for the length of the block."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="unistream-") as scratch:
        copy_file(path, copy := Path(scratch, path.name))
        yield copy


def local_file(path: Path) -> Path:
    """Returns a local copy of a file that no longer changes, or the file if it is local."""
    return _kept_copy(path, path.stat()) if is_remote(path) else path


@functools.cache
def _kept_copy(path: Path, version: Any) -> Path:
    copy_file(path, copy := scratch_folder() / path.name)
    return copy


@functools.cache
def local_copy(folder: Path) -> Path:
    """Returns a local copy of a folder that no longer changes, or the folder if it is local."""
    if not is_remote(folder):
        return folder
    copy = scratch_folder()
    for name, is_folder in entries(folder):
        if not is_folder:
            copy_file(folder / name, copy / name)
    return copy
