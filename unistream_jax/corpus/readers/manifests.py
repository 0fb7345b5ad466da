"""Finds the manifests of a corpus, tells their formats, and reads those in JSON, CSV or TSV."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from unistream_jax.corpus.readers.audio_index import AudioFinder, by_folder, full_path, is_audio
from unistream_jax.corpus.readers.delimited import find_layout, table_rows
from unistream_jax.corpus.readers.rows import (
    AUDIO,
    ID,
    TEXT,
    Row,
    as_row,
    first_value,
    listed_utterance,
)
from unistream_jax.corpus.readers.split_names import is_split_folder
from unistream_jax.corpus.readers.text_files import each, json_records, open_text
from unistream_jax.data.utterance import Items, Problem, Utterance
from unistream_jax.errors import UserError

METADATA = re.compile(r"metadata\.(csv|tsv|txt|jsonl|parquet)(\.gz)?", re.IGNORECASE)
_MANIFEST = re.compile(r".*\.(csv|tsv|psv|jsonl?|ndjson)(\.gz)?|metadata\.txt", re.IGNORECASE)


def manifest_format(path: Path) -> str | None:
    """Returns a manifest's format, or None for a file that lists no audio."""
    name = path.name.lower()
    if name.endswith(".parquet"):
        return "parquet"
    if name.endswith((".tar", ".tar.gz", ".tgz")):
        return "webdataset"
    with contextlib.suppress(UserError):
        with open_text(path) as file:
            start = file.read(1 << 16).lstrip()
        if re.match(r"[{\[]", start) or ".json" in name:
            return "gigaspeech" if re.search(r'"audios"\s*:\s*\[', start) else _json_format(path)
        if layout := find_layout(path):
            is_common_voice = {"clientid", "path", "sentence"} <= set(layout.columns)
            return "common_voice" if is_common_voice else "csv"
    return None


def _json_format(path: Path) -> str | None:
    for record in itertools.islice(json_records(path), 20):
        keys = set() if isinstance(record, Problem) else as_row(record[1]).keys()
        if "supervisions" in keys or keys >= {"recordingid", "start"} or keys >= {"id", "sources"}:
            return "lhotse"
        if "audiofilepath" in keys:
            return "nemo"
        if keys >= {"id", "wav"}:
            return "emilia"
        if not keys.isdisjoint(AUDIO):
            return "jsonl"
    return None


def possible_manifests(files: list[Path]) -> Iterator[Path]:
    """Filters a folder's files. One that is named like an audio file describes only that file."""
    stems = {path.stem for path in files if is_audio(path)}
    return (path for path in files if _MANIFEST.fullmatch(path.name) and path.stem not in stems)


def find_manifests(source: Path, *formats: str) -> Iterator[Path]:
    """Yields the source itself, or each manifest of those formats below it."""
    if not source.is_dir():
        return iter([source])
    found = (path for files in by_folder(source) for path in possible_manifests(files))
    return (path for path in found if manifest_format(path) in formats)


def read_each(source: Path, manifests: Iterable[Path], read: Callable[[Path], Items]) -> Items:
    """In a folder, a manifest that cannot be read is one bad item."""
    for path in manifests:
        try:
            for item in read(path):
                yield replace(item, manifest=path) if isinstance(item, Utterance) else item
        except UserError as error:
            if path == source:
                raise
            yield Problem(str(error))


def read_jsonl(source: Path) -> Items:
    """Audio paths start at the manifest's folder. A line with no transcript has an empty `text`."""
    manifests = find_manifests(source, "jsonl", "nemo", "emilia")
    return read_each(source, manifests, lambda path: jsonl_utterances(path, needs_text=True))


def jsonl_utterances(manifest: Path, look_above: bool = False, needs_text: bool = False) -> Items:
    find = AudioFinder(manifest, look_above)

    def utterance(fields: dict[str, Any]) -> Iterator[Utterance]:
        item = listed_utterance(row := as_row(fields), find)
        if needs_text and not item.text and row.keys().isdisjoint(TEXT):
            raise UserError("text: Field required")
        yield item

    return each(json_records(manifest), utterance)


def read_tables(source: Path) -> Items:
    """Reads CSV and TSV manifests, and lists without a header such as LJSpeech's."""
    tables = list(find_manifests(source, "csv", "common_voice"))
    # Beside tables of transcripts, one without any holds the same files' durations or scores.
    with_text = [x for x in tables if (y := find_layout(x)) and not set(y.columns).isdisjoint(TEXT)]
    return read_each(source, with_text or tables, table_utterances)


def table_utterances(table: Path, look_above: bool = True) -> Items:
    layout, find = find_layout(table), AudioFinder(table, look_above)
    defaults, folder = {}, full_path(table).parent
    if layout and layout.header is None and layout.delimiter == "|":  # LJSpeech has one speaker.
        defaults["speaker"] = (folder.parent if is_split_folder(folder, folder) else folder).name

    def utterance(row: Row) -> Iterator[Utterance]:
        if row.keys().isdisjoint(AUDIO):
            row["audio"] = first_value(row, ID)
        yield listed_utterance(defaults | row, find)

    return each(table_rows(table, layout), utterance)
