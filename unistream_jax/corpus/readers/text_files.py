"""Reads the text files of a corpus, plain or gzipped."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from unistream_jax.data.utterance import Problem
from unistream_jax.errors import UserError, first_line
from unistream_jax.faults import is_transient

MAX_LINE_CHARACTERS = 64 << 20


class _Damaged(UserError):
    """A file that cannot be read to its end."""


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")


@contextlib.contextmanager
def open_text(path: Path, errors: str = "replace") -> Iterator[TextIO]:
    """UTF-8, or the UTF-16 that Windows calls Unicode text."""
    require_file(path)
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors) as text:
                yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _Damaged(f"{path}: is damaged or cut short ({first_line(error)})") from None
    except OSError as error:
        if is_transient(error):  # The file is sound, and must not be skipped for an outage.
            raise
        raise UserError(f"{path}: {error.strerror or error}") from None


def decoded(content: bytes) -> str:
    """The same, for a file inside an archive."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise UserError("not UTF-8 text; save it as UTF-8") from None


def numbered_lines(path: Path, edges: str | None = None) -> Iterator[tuple[str, str] | Problem]:
    """Yields ("file:number", line) for each line that is not blank, stripped of `edges`."""
    try:
        with open_text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if "\0" in line and number == 1:
                    yield Problem(f"{path}: not UTF-8 text; save it as UTF-8")
                    return
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UserError(f"{path}:{number}: a line is over the limit of 64 MB")
                if "\ufffd" in line or "\0" in line:
                    yield Problem(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
                elif line := line.lstrip("\ufeff").strip(edges) if line.strip() else "":
                    yield f"{path}:{number}", line
    except _Damaged as error:
        yield Problem(str(error))


def read_transcript(path: Path) -> str:
    """All lines of a file, as one."""
    lines = []
    for line in numbered_lines(path):
        if isinstance(line, Problem):
            raise UserError(line.message)
        lines.append(line[1])
    return " ".join(lines)


def each[T, R](
    items: Iterable[tuple[str, T] | Problem], convert: Callable[[T], Iterable[R]]
) -> Iterator[R | Problem]:
    """What `convert` makes of each (origin, item). Its error becomes a problem of that origin."""
    for item in items:
        if isinstance(item, Problem):
            yield item
            continue
        try:
            yield from convert(item[1])
        except UserError as error:
            yield Problem(f"{item[0]}: {error}")
