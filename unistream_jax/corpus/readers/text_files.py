"""Reads the text and JSON files of a corpus, plain or gzipped, one item at a time."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from unistream_jax import schema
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
    """Opens UTF-8 text, or the UTF-16 that Windows calls Unicode text."""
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
    """Decodes the text of a file inside an archive."""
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
    """Returns all lines of a file, joined into one."""
    lines = []
    for line in numbered_lines(path):
        if isinstance(line, Problem):
            raise UserError(line.message)
        lines.append(line[1])
    return " ".join(lines)


def each[T, R](
    items: Iterable[tuple[str, T] | Problem], convert: Callable[[T], Iterable[R]]
) -> Iterator[R | Problem]:
    """Converts each (origin, item). An error in `convert` becomes a problem of that origin."""
    for item in items:
        if isinstance(item, Problem):
            yield item
            continue
        try:
            yield from convert(item[1])
        except UserError as error:
            yield Problem(f"{item[0]}: {error}")


def keyed(line: str) -> tuple[str, str]:
    """Splits a line into its first word and the rest."""
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest)


def json_items(path: Path, prefix: str) -> Iterator[tuple[str, Any] | Problem]:
    """Yields ("file: item n", value). `prefix` is ijson's, such as "audios.item"."""
    try:
        with open_text(path, "strict") as file:
            utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
            for number, item in enumerate(ijson.items(utf8, prefix, use_float=True), start=1):
                yield f"{path}: item {number}", item
    except (ijson.JSONError, UnicodeError) as error:
        yield Problem(f"{path}: not valid UTF-8 JSON to its end ({first_line(error)})")


def json_object(text: str) -> dict[str, Any]:
    """Parses one JSON object, with its keys in lower case."""
    try:
        fields = json.loads(text, object_hook=_lower_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(f"not valid JSON ({getattr(error, 'msg', error)})") from None
    return _checked(fields)


def _checked(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise UserError("each line must be one JSON object")
    return fields


def _lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}


def json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]] | Problem]:
    """Yields (origin, object) for a file of JSON lines, or of one list of objects."""
    try:
        with open_text(path) as file:
            is_list = re.match(r"\s*\[\s*\{", file.read(4096))
    except UserError:  # Reading it below names the cause, after the lines that are whole.
        is_list = None
    for item in json_items(path, "item") if is_list else numbered_lines(path):
        if isinstance(item, Problem):
            yield item
            continue
        origin, value = item
        try:
            yield origin, _lower_keys(_checked(value)) if is_list else json_object(value)
        except UserError as error:
            yield Problem(f"{origin}: {error}")


def json_lines[T, R](path: Path, kind: type[T], convert: Callable[[T], R]) -> Iterator[R | Problem]:
    """Parses each record as `kind`, ignoring other keys, and converts it."""
    return each(
        json_records(path), lambda x: [convert(schema.parse(kind, x, "", ignore_unknown=True))]
    )
