"""Folders on this machine or in a `gs://` bucket, behind pathlib's interface."""

import atexit
import functools
import shutil
import tempfile
from os import PathLike, fspath
from pathlib import Path
from typing import cast

from unistream_jax.errors import UserError, import_extra


def locate(name: str | PathLike[str]) -> Path:
    """Use it in place of `Path`, which would turn `gs://` into a local folder named `gs:`."""
    text = fspath(name)
    if text.startswith("gs://"):
        import_extra("gcsfs", "gcs", "a gs:// path")
        from etils import epath  # Late: local runs and benchmarks do without it.

        return cast(Path, epath.Path(text))
    if "://" in text or text.startswith("gs:/"):
        raise UserError(f"{text}: is neither a local path nor a gs:// one")
    return Path(text)


def is_remote(path: str | Path) -> bool:
    return str(path).startswith("gs://")


def native_name(path: Path) -> str:
    """For libraries that open files and buckets by themselves."""
    return str(path if is_remote(path) else path.resolve())


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 16 << 20)


def remove_folder(folder: Path) -> None:
    if is_remote(folder):
        folder.rmtree()  # type: ignore[attr-defined]
    else:
        shutil.rmtree(folder)


def scratch_folder() -> Path:
    """A local folder that lasts as long as the process."""
    folder = Path(tempfile.mkdtemp(prefix="unistream-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def local_file(path: Path) -> Path:
    """A file that no longer changes, on this machine."""
    if not is_remote(path):
        return path
    copy_file(path, copy := scratch_folder() / path.name)
    return copy


@functools.cache
def local_copy(folder: Path) -> Path:
    """A folder that no longer changes, with its files on this machine."""
    if not is_remote(folder):
        return folder
    copy = scratch_folder()
    for path in folder.iterdir():
        if not path.is_dir():
            copy_file(path, copy / path.name)
    return copy
