"""Finds the manifests of a corpus, and tells their formats by their content."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import by_folder, is_audio
from unistream_jax.corpus.readers.delimited import find_layout
from unistream_jax.corpus.readers.json_stream import json_records
from unistream_jax.corpus.readers.rows import AUDIO, as_row
from unistream_jax.corpus.readers.split_names import Items
from unistream_jax.corpus.readers.text_files import open_text
from unistream_jax.data.utterance import Problem, Utterance
from unistream_jax.errors import UserError

METADATA = re.compile(r"metadata\.(csv|tsv|txt|jsonl|parquet)(\.gz)?", re.IGNORECASE)
_MANIFEST = re.compile(r".*\.(csv|tsv|psv|jsonl?|ndjson)(\.gz)?|metadata\.txt", re.IGNORECASE)


def manifest_format(path: Path) -> str | None:
    """None for a file that lists no audio."""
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
            if {"clientid", "path", "sentence"} <= set(layout.columns):
                return "common_voice"
            return "csv"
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
    """Of one folder's files. One that is named like an audio file describes that file alone."""
    stems = {path.stem for path in files if is_audio(path)}
    return (path for path in files if _MANIFEST.fullmatch(path.name) and path.stem not in stems)


def find_manifests(source: Path, *formats: str) -> Iterator[Path]:
    """The source itself, or each manifest of those formats below it."""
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
