"""Fingerprints of what stages read and write."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from unistream_jax.data import shards
from unistream_jax.locations import entries, is_remote, locate
from unistream_jax.weights import model_folder
from unistream_jax.weights.integrity import file_checksum

_READ_FILES = 1000  # Of a folder with more, or in a bucket, sizes and dates stand for the content.
MODEL_FILES = r".*\.(json|jinja|safetensors)"


def output_fingerprint(path: Path) -> str:
    if (path / shards.FORMAT.header).is_file():
        return shards.DataSet(path).fingerprint
    if (path / model_folder.FORMAT.header).is_file():
        return model_folder.model_fingerprint(path)
    return _files_fingerprint(path, ".*")


def path_fingerprints(names: Iterable[str | None], pattern: str = ".*") -> dict[str, str]:
    """Fingerprints the names that are paths, unlike a hub id. `pattern` chooses the files."""
    paths = {name: locate(name) for name in names if name}
    return {name: _files_fingerprint(x, pattern) for name, x in paths.items() if x.exists()}


def _files_fingerprint(path: Path, pattern: str) -> str:
    files = list(_files(path, pattern)) if path.is_dir() else [path] * path.exists()
    digest = hashlib.sha256()
    for file in files:
        if is_remote(path) or len(files) > _READ_FILES:
            content = f"{(found := file.stat()).st_size} {found.st_mtime_ns}"
        else:
            content = file_checksum(file)
        digest.update(repr((str(file).removeprefix(str(path)), content)).encode())
    return digest.hexdigest()


def _files(folder: Path, pattern: str) -> Iterator[Path]:
    for name, is_folder in sorted(entries(folder)):
        if is_folder and not name.startswith("."):
            yield from _files(folder / name, pattern)
        elif not name.startswith(".") and re.fullmatch(pattern, name):
            yield folder / name
