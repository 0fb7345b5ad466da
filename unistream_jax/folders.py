"""Folders that are written whole or not at all, and carry a format version."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unistream_jax.errors import UserError


@dataclass(frozen=True)
class FolderFormat:
    """A kind of folder, recognised by one JSON file in it."""

    name: str
    header: str
    version: int

    def write_header(self, folder: Path, fields: dict[str, Any]) -> None:
        header = {"format": self.name, "version": self.version, **fields}
        unfinished = folder / f".{self.header}"
        unfinished.write_text(json.dumps(header, indent=2) + "\n", encoding="utf-8")
        unfinished.replace(folder / self.header)

    def read_header(self, folder: Path) -> dict[str, Any]:
        if not folder.is_dir():
            raise UserError(f"{folder}: no such folder")
        path = folder / self.header
        if not path.is_file():
            raise UserError(f"{folder}: not a {self.name} (it has no {self.header})")
        try:
            header = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path}: not valid JSON ({error})") from None
        if not isinstance(header, dict) or header.pop("format", None) != self.name:
            raise UserError(f"{folder}: not a {self.name} ({self.header} describes something else)")
        if (version := header.pop("version", None)) != self.version:
            raise UserError(
                f"{path}: format version {version}; this release reads version {self.version}"
            )
        return header


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` when the block ends without an error."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: already exists; remove it or choose another name")
    folder = folder.resolve()
    scratch = folder.with_name(f".{folder.name}.partial-{os.getpid()}")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        scratch.replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
