"""Finds the files of a corpus."""

import functools
import itertools
import os
import posixpath
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.files import AUDIO_SUFFIXES
from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.errors import UserError
from unistream_jax.locations import entries, is_remote, locate, locate_from

_AUDIO_FOLDERS = ("wavs", "wav", "clips", "audio", "audios")


@dataclass(frozen=True, kw_only=True)
class ParquetCell(Recording):
    """Audio in a Parquet file. `member` only names it."""

    column: str
    row: int


def full_name(path: Path) -> str:
    """Returns the absolute name without `..`, leaving symbolic links as they are."""
    return str(path) if is_remote(path) else os.path.abspath(path)  # noqa: PTH100


def full_path(path: Path) -> Path:
    return path if is_remote(path) else Path(full_name(path))


def listing(folder: Path) -> tuple[list[Path], list[str]]:
    """Returns a folder's files and its subfolders' names, sorted and without hidden ones."""
    found = sorted(
        x for x in entries(folder) if not x[0].startswith((".", "__MACOSX", "lost+found"))
    )
    files = [folder / name for name, is_folder in found if not is_folder]
    return files, [name for name, is_folder in found if is_folder]


def by_folder(root: Path) -> Iterator[list[Path]]:
    """Yields each folder's files, from the top down."""
    if not root.is_dir():
        raise UserError(f"{root}: {'is not a folder' if root.exists() else 'no such folder'}")

    def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[list[Path]]:
        if (real := folder.resolve()) not in above:  # A link may point back up.
            files, subfolders = listing(folder)
            yield files
            for name in subfolders:
                yield from walk(folder / name, (*above, real))

    return walk(root, ())


def list_files(root: Path, *endings: str) -> Iterator[Path]:
    """Yields every file below `root` whose name has one of `endings`, in any letter case."""
    return (p for files in by_folder(root) for p in files if p.name.lower().endswith(endings))


def is_audio(path: Path | str) -> bool:
    return str(path).lower().endswith(AUDIO_SUFFIXES)


def find_audio(name: str, manifest: Path, look_above: bool = True) -> Path:
    """Toolkits write a path as seen from a recipe's folder, which lies above the manifest."""
    if not (name := name.strip()) or "\0" in name:
        raise UserError("names no audio file")
    if "://" in name and not is_remote(name):
        raise UserError(f"{name} is a URL, which is not fetched")
    start = manifest.parent
    if not name.isascii() or "\\" in name:
        # Windows writes backslashes, and macOS may store an accent as a character of its own.
        slashed = name.replace("\\", "/")
        spellings = name, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
        name = next((x for x in spellings if not is_remote(start) and _exists(start / x)), slashed)
    if is_remote(name) or name.startswith("/") or not look_above:
        return locate_from(start, name)
    landmark = posixpath.dirname(name)
    if is_remote(manifest):
        return locate_from(_folder_with(name if name.endswith(".tar") else landmark, start), name)
    # The file's folder decides, so that a missing file is not replaced by another corpus's.
    folders = (start, *full_path(manifest).parent.parents, Path())
    return next((x for x in folders if _exists(x / (landmark or name))), start) / name


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110, since a name may be too long.


class AudioFinder:
    """Finds a manifest's audio. A bare name may lack its suffix, or lie in a folder like `wavs`."""

    def __init__(self, manifest: Path, look_above: bool = False) -> None:
        self._manifest, self._look_above = manifest, look_above

    def __call__(self, name: str) -> Path:
        path = find_audio(name, self._manifest, look_above=False)
        if not is_remote(path) and os.path.isfile(path):  # noqa: PTH113
            return path
        return self.nearby(name) or find_audio(name, self._manifest, self._look_above)

    def nearby(self, name: str) -> Path | None:
        is_bare = name and "/" not in name and "\\" not in name
        found = self._nearby.get(name.lower()) if is_bare else None
        return locate(found) if found else None

    @functools.cached_property
    def _nearby(self) -> DiskTable:
        table, start = DiskTable(), self._manifest.parent
        files, subfolders = listing(start)
        usual = (*_AUDIO_FOLDERS, self._manifest.stem.lower())
        below = (listing(start / name)[0] for name in subfolders if name.lower() in usual)
        for path in filter(is_audio, itertools.chain(files, *below)):
            table.add(path.name.lower(), str(path))
            table.add(path.stem.lower(), str(path))
        return table


@functools.lru_cache(1024)
def _folder_with(name: str, start: Path) -> Path:
    """In a bucket a file's folder is looked for, since a request for each file would take hours."""
    folders = [start, *start.parents[:-2]]  # The last two lie above the bucket.
    return next((folder for folder in folders if locate_from(folder, name).exists()), start)
