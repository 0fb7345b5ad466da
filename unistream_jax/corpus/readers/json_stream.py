"""Reads JSON lines, or a list in a JSON file, one item at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from unistream_jax import schema
from unistream_jax.corpus.readers.text_files import each, numbered_lines, open_text
from unistream_jax.data.utterance import Problem
from unistream_jax.errors import UserError, first_line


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
    """One JSON object, with its keys in lower case."""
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
    """What `convert` makes of each record. Keys that `kind` lacks are ignored."""
    return each(
        json_records(path), lambda x: [convert(schema.parse(kind, x, "", ignore_unknown=True))]
    )
