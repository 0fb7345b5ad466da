"""Reads Parquet files, whose rows hold audio as Hugging Face stores it, or name audio files."""

import contextlib
import functools
import io
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import soundfile

from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import AudioFinder, ParquetCell, list_files
from unistream_jax.corpus.readers.manifests import (
    AUDIO,
    Row,
    as_row,
    column_name,
    listed_utterance,
    read_each,
    row_utterance,
)
from unistream_jax.corpus.readers.text_files import each, require_file
from unistream_jax.data.utterance import Items, Utterance
from unistream_jax.errors import UserError, first_line
from unistream_jax.faults import is_transient

_BATCH_ROWS, _KEPT_BATCHES = 16, 8
_CURSORS = threading.Lock()


def read_parquet(source: Path) -> Items:
    paths = list_files(source, ".parquet") if source.is_dir() else [source]
    return read_each(source, paths, parquet_utterances)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow  # Late: it takes a while, and other formats do without it.
    import pyarrow.parquet

    require_file(path)
    try:
        with path.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if is_transient(error):
            raise
        raise UserError(f"{path}: is no whole Parquet file ({first_line(error)})") from None


def parquet_utterances(path: Path) -> Items:
    """Yields a file's utterances without reading their audio."""
    with _opened(path) as file:
        embedded, columns = _columns(file.schema_arrow)
        if not embedded and set(map(column_name, columns)).isdisjoint(AUDIO):
            raise UserError(f"{path}: has no column of audio, or of its files' names")
        batches = file.iter_batches(1024, columns=columns, use_threads=False)
        records = (record for batch in batches for record in batch.to_pylist())
        rows = enumerate(records if columns else itertools.repeat({}, file.metadata.num_rows))
        find, ids = AudioFinder(path), set[str]()

        def utterance(numbered: tuple[int, Row]) -> Iterator[Utterance]:
            number, record = numbered
            if isinstance(record.get("json"), dict):  # From a WebDataset that the hub converted.
                record = record["json"] | record
            if not embedded:
                yield listed_utterance(as_row(record), find)
                return
            # Any times in the row tell where the audio was cut from, and so are not applied.
            name = PureWindowsPath((record.get(embedded) or {}).get("path") or "").name
            place = f"{path.stem}/{number}"
            member = (name or f"row {number + 1}", 0, 0)
            cell = ParquetCell(path, member, column=embedded, row=number)
            item = row_utterance(as_row(record), cell, name or place)
            # In some corpora, such as FLEURS, `id` numbers the sentence.
            ids.add(unique := next((x for x in (item.id, name) if x and x not in ids), place))
            yield replace(item, id=unique)

        yield from each(((f"{path}: row {row[0] + 1}", row) for row in rows), utterance)


def _columns(schema: Any) -> tuple[str | None, list[str]]:
    """Returns the column that holds the audio, and the columns that are cheap to read."""
    from pyarrow import types

    def parts(kind: Any) -> set[str]:
        return {field.name for field in kind} if types.is_struct(kind) else set()

    def is_binary(kind: Any) -> bool:
        return types.is_binary(kind) or types.is_large_binary(kind)

    heavy = {
        x.name: x.type for x in schema if is_binary(x.type) or parts(x.type) & {"bytes", "array"}
    }
    named = (name for usual in AUDIO for name in heavy if column_name(name) == usual)
    # Lists of numbers are features, and few other nested columns are of use.
    light = [
        x.name
        for x in schema
        if x.name not in heavy
        and (not types.is_nested(x.type) or x.name.lower() in ("words", "json"))
    ]
    names_files = not set(map(column_name, light)).isdisjoint(AUDIO)
    embedded = next(named, None) or next(
        (x for x in heavy if parts(heavy[x]) or not names_files), None
    )
    if embedded and "path" in parts(heavy[embedded]):
        light.append(f"{embedded}.path")
    return embedded, light


def cell_audio(cell: ParquetCell) -> Recording:
    """Returns the cell with its content, or the file that it names if it holds none."""
    stat = cell.path.stat()
    with _CURSORS:
        value = _cursor(cell.path, cell.column, (stat.st_size, stat.st_mtime_ns)).value(cell.row)
    parts = value if isinstance(value, dict) else {"bytes": value}
    if parts.get("bytes"):
        return replace(cell, content=parts["bytes"])
    if parts.get("array") and (parts.get("sampling_rate") or 0) > 0:
        samples, content = np.asarray(parts["array"]), io.BytesIO()
        scaled = samples / 32768 if samples.dtype.kind == "i" else samples.astype(np.float32)
        soundfile.write(content, scaled.T, parts["sampling_rate"], "FLOAT", format="WAV")
        return replace(cell, content=content.getvalue())
    if parts.get("path"):
        return Recording(AudioFinder(cell.path, look_above=True)(parts["path"]))
    raise UserError(f"{cell}: holds no audio")


class _Cursor:
    """Reads one column forwards in small batches, since a row group may fill the memory.

    It keeps the last few, because threads ask for neighbouring rows in any order.
    """

    def __init__(self, path: Path, column: str) -> None:
        self._path, self._column = path, column
        self._kept = deque[tuple[int, Any]](maxlen=_KEPT_BATCHES)
        self._batches: Iterator[tuple[int, Any]] = iter(())
        self._wanted = 0

    def value(self, row: int) -> Any:
        for first, values in self._kept:
            if first <= row < first + len(values):
                return values[row - first].as_py()
        self._wanted = row
        going_back = not self._kept or row < self._kept[-1][0]
        # After a damaged row group the old reader is spent, so a new one may have to follow it.
        for batches in (iter(()) if going_back else self._batches, self._read()):
            self._batches = batches
            for first, values in batches:
                self._kept.append((first, values))
                if row < first + len(values):
                    return values[row - first].as_py()
        raise UserError(f"{self._path}: has no row {row + 1}")

    def _read(self) -> Iterator[tuple[int, Any]]:
        with _opened(self._path) as file:
            end = 0
            for group in range(file.num_row_groups):
                first, end = end, end + file.metadata.row_group(group).num_rows
                if self._wanted < end:
                    for batch in file.iter_batches(_BATCH_ROWS, [group], [self._column], False):
                        yield first, batch.column(0)
                        first += len(batch)


@functools.lru_cache(4)
def _cursor(path: Path, column: str, version: tuple[int, int]) -> _Cursor:
    return _Cursor(path, column)
