"""Files and folders that are written whole or not at all, and never at the cost of another file."""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from unistream_jax.errors import UserError
from unistream_jax.locations import copy_file, entries, is_remote

Header = dict[str, Any]
# Marks a folder that is written in place: in a bucket, which cannot rename one, or part by part.
UNFINISHED = "UNFINISHED"
_SIGNATURE_BYTES = 512
_SCRATCH = re.compile(r"\.partial-[0-9a-f]{16}-(.*)", re.DOTALL)
_SCRATCH_TAIL = 50  # Characters of the real name, so that a long one still fits in 255 bytes.


@dataclass(frozen=True)
class FolderFormat:
    """A kind of folder, recognised by one JSON file in it.

    `migrations[i]` turns a header of version `oldest + i` into one of the next version.
    """

    name: str
    header: str
    migrations: Sequence[Callable[[Header], Header]] = ()
    oldest: int = 1  # Earlier versions were never released.

    @property
    def version(self) -> int:
        return self.oldest + len(self.migrations)

    def write_header(self, folder: Path, fields: Header) -> None:
        header = {"format": self.name, "version": self.version, **fields}
        write_whole(folder / self.header, (json.dumps(header, indent=2) + "\n").encode())

    def read_header(self, folder: Path) -> Header:
        if not folder.is_dir():
            raise UserError(f"{folder}: no such folder")
        if not is_finished(folder):
            raise UserError(f"{folder}: was not written to its end")
        path = folder / self.header
        if not path.is_file():
            raise UserError(f"{folder}: not a {self.name} (it has no {self.header})")
        header = read_json(path)
        if header.pop("format", None) != self.name:
            raise UserError(f"{folder}: not a {self.name} ({self.header} describes something else)")
        version = header.pop("version", None)
        if not isinstance(version, int) or not self.oldest <= version <= self.version:
            raise UserError(
                f"{path}: format version {version}; this release reads "
                f"{self.oldest} up to {self.version}"
            )
        for migrate in self.migrations[version - self.oldest :]:
            header = migrate(header)
        return header


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, and never a part."""
    if is_remote(path):
        path.write_bytes(content)
    else:
        with new_file(path) as file:
            file.write(content)


def read_json(path: Path) -> Header:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise UserError(f"{path}: not a JSON object")
    return fields


def has_signature(path: Path, signature: bytes) -> bool:
    """Whether a file shows, near its start, that this program wrote it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(_SIGNATURE_BYTES)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a seekable file with `path`'s suffix. `path` changes only once the block ends well.

    A symbolic link, a FIFO or a device stays what it is, and is written through.
    """
    if path.is_dir():
        raise UserError(f"{path}: is a folder")
    if is_remote(path) or _is_stream(path):
        with tempfile.TemporaryDirectory(prefix="unistream-") as folder:
            with (scratch := Path(folder, path.name)).open("w+b") as file:
                yield file
            if is_remote(path):
                copy_file(scratch, path)
            else:
                with scratch.open("rb") as file, path.open("ab") as stream:
                    shutil.copyfileobj(file, stream)
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(_scratch_name(path.name))
    try:
        with scratch.open("x+b") as file:
            yield file
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Standard output counts as one even where the shell has sent it to a file."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(found.st_mode) or os.path.samestat(found, os.fstat(1))


def _scratch_name(name: str) -> str:
    """It is random, so it is never a user's file, nor another writer's."""
    return f".partial-{secrets.token_hex(8)}-{name[-_SCRATCH_TAIL:]}"


def is_finished(folder: Path) -> bool:
    return folder.exists() and not (folder / UNFINISHED).exists()


def require_vacant(folder: Path, writer: str = "files") -> None:
    """Accepts no folder, an empty one, or one that the same kind of writer left unfinished."""
    if folder.exists() and not folder.is_dir():
        vacant = False
    elif (folder / UNFINISHED).exists():
        vacant = _marker(folder)[:1] in ([], [_marker_title(writer)])
    else:
        vacant = not folder.exists() or all(_SCRATCH.fullmatch(name) for name, _ in entries(folder))
    if not vacant:
        raise UserError(f"{folder}: already exists; remove it or choose another name")


def mark_unfinished(folder: Path, writer: str) -> None:
    """Starts or resumes writing a folder in place. Its marker lists the writer's own files."""
    require_vacant(folder, writer)
    if not (folder / UNFINISHED).exists():
        _write_marker(folder, [_marker_title(writer)])


def reopen(folder: Path, own_names: Iterable[str], writer: str = "files") -> None:
    """Marks a finished folder unfinished, so that its writer replaces these files and no others."""
    _write_marker(folder, [_marker_title(writer), *(_listed(folder / x) for x in own_names)])


def _reserve(folder: Path, files: list[Path]) -> None:
    """Lists files that are about to enter an unfinished folder, unless a user has their names."""
    if not (lines := _marker(folder)):  # An empty marker is from before they had lists.
        return
    if taken := {name for name, _ in entries(folder)}.intersection(file.name for file in files):
        raise not_ours(folder / min(taken))
    _write_marker(folder, [*lines, *map(_listed, files)])


def remove_reserved(folder: Path) -> None:
    """Removes the files that the marker lists, and frees their names."""
    if listed := (lines := _marker(folder))[1:]:
        for path in (folder / line.partition(" ")[2] for line in listed):
            if path.parent == folder and path.is_file() and _listed(path) in listed:
                path.unlink()
        _write_marker(folder, lines[:1])


def _listed(file: Path) -> str:
    """With its size, since a user's file may take the name if ours never arrives."""
    return f"{file.stat().st_size} {file.name}"


def not_ours(path: Path) -> UserError:
    return UserError(f"{path}: would be overwritten, but is not this command's; move it away")


def _marker_title(writer: str) -> str:
    return f"unistream, version 1, is writing {writer} here:"


def _marker(folder: Path) -> list[str]:
    return (folder / UNFINISHED).read_bytes().decode(errors="replace").splitlines()


def _write_marker(folder: Path, lines: list[str]) -> None:
    write_whole(folder / UNFINISHED, "".join(f"{line}\n" for line in lines).encode())


def remove_own(folder: Path, pattern: str) -> None:
    """Removes scratch files, and files whose whole names match `pattern`. No folder is entered."""
    for name, is_folder in entries(folder) if folder.is_dir() else ():
        if not is_folder and (re.fullmatch(pattern, name) or _SCRATCH.fullmatch(name)):
            (folder / name).unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()


def remove_scratch(folder: Path) -> None:
    """Clears up after killed writers of `folder`. No living one may be at work."""
    if not is_remote(folder):
        for scratch in [*folder.parent.glob(".partial-*"), *folder.glob(".partial-*")]:
            match = _SCRATCH.fullmatch(scratch.name)
            if match and match[1] == folder.name[-_SCRATCH_TAIL:] and scratch.is_dir():
                shutil.rmtree(scratch)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a local scratch folder, whose files are `folder`'s once the block ends well."""
    require_vacant(folder)
    if is_remote(folder):
        mark_unfinished(folder, "files")
        with tempfile.TemporaryDirectory(prefix="unistream-") as name:
            yield Path(name)
            _fill(folder, Path(name))
        return
    folder = folder.resolve()
    # A folder that is there stays, since it may be a mount point or a shell's working directory.
    scratch = (folder if folder.exists() else folder.parent) / _scratch_name(folder.name)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if folder.exists():
            _fill(folder, scratch)
        else:
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _fill(folder: Path, scratch: Path) -> None:
    mark_unfinished(folder, "files")
    remove_reserved(folder)
    move_in(scratch, folder)
    (folder / UNFINISHED).unlink()


def move_in(scratch: Path, folder: Path) -> None:
    """Moves a local folder's files into an unfinished one, or none if a user's is in the way."""
    files = sorted(scratch.iterdir())
    _reserve(folder, files)
    for file in files:
        if is_remote(folder):
            hand_over(file, folder)
        else:  # From another file system it is copied, and must still arrive whole.
            shutil.move(file, arriving := folder / _scratch_name(file.name))
            arriving.replace(folder / file.name)


def hand_over(file: Path, folder: Path) -> None:
    """Frees the local disk of a complete file in `folder`'s scratch folder."""
    if is_remote(folder):
        copy_file(file, folder / file.name)
        file.unlink()
