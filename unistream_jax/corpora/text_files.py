"""Reads the text files of a corpus."""

from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpora.utterance import Problem
from unistream_jax.errors import UserError


def numbered_lines(path: Path, edges: str | None = None) -> Iterator[tuple[str, str] | Problem]:
    """Yields ("file:number", line) for each line that is not blank, stripped of `edges`."""
    if not path.is_file():
        raise UserError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            if "\0" in line:
                yield Problem(f"{path}: not UTF-8 text; save it as UTF-8")
                return
            if "\ufffd" in line:
                yield Problem(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
            elif line.strip():
                yield f"{path}:{number}", line.strip(edges)
