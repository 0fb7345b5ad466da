"""Reads JSON-lines and delimited manifests, and turns the rows of any table into utterances."""

import contextlib
import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import AudioFinder, by_folder, full_path, is_audio
from unistream_jax.corpus.readers.given_times import TimedWord, seconds, span, timed_words
from unistream_jax.corpus.readers.split_names import is_split_folder, named_split, usual_split
from unistream_jax.corpus.readers.text_files import each, json_records, numbered_lines, open_text
from unistream_jax.data.utterance import Items, Problem, Utterance, language_tag, speaker_name
from unistream_jax.errors import UserError

Row = dict[str, Any]  # Its keys are as `column_name` gives them.

# In order of preference.
AUDIO = (
    *("audio", "filename", "audiofilepath", "audiopath", "audiofile", "audiofilename", "wav"),
    *("wavpath", "wavfile", "wavfilename", "wavname", "filepath", "path", "file", "clip"),
)
TEXT = (
    *("text", "sentence", "transcription", "transcript", "normalizedtext", "textnormalized"),
    *("normalizedtranscription", "rawtext", "rawtranscription", "textoriginal", "originaltext"),
    *("tgttext", "txt", "wrd"),
)
ID = ("id", "uttid", "utteranceid")
_SPEAKER = ("speaker", "speakerid", "speakername", "spk", "spkid", "clientid")
_LANGUAGE = ("language", "lang", "locale")
_TIMES = {
    "start": ("start", "starttime", "begintime", "begin", "offset"),
    "end": ("end", "endtime", "stop"),
    "duration": ("duration",),
}
_UNITS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1000}
_TIME_COLUMNS = {
    name + unit: (kind, per_second)
    for kind, names in _TIMES.items()
    for name in names
    for unit, per_second in _UNITS.items()
}


@functools.lru_cache(1024)
def column_name(header: str) -> str:
    """`File Name`, `file_name` and `fileName` are one column."""
    return re.sub(r"[\W_]", "", header.lower())


def as_row(fields: Mapping[str, Any]) -> Row:
    """Normalises the keys. Of two that then collide, as `id` and `_id` do, the shorter counts."""
    return {column_name(key): fields[key] for key in sorted(fields, key=len, reverse=True)}


def first_value(row: Row, names: Iterable[str]) -> Any:
    """pandas writes a missing value as NaN, which differs from itself."""
    values = (row.get(name) for name in names)
    return next((x for x in values if x is not None and x != "" and x == x), None)


def audio_name(row: Row) -> str:
    name = first_value(row, AUDIO)
    if isinstance(name, dict):  # As Hugging Face's `datasets` exports it.
        name = name.get("path")
    if not isinstance(name, str) or not name.strip():
        raise UserError("audio: names no audio file")
    return name.strip()


@dataclass(frozen=True)
class _Fields:
    text: str | None
    speaker: str | int | None
    id: str | int | None
    split: str | None
    words: list[TimedWord] | None


def listed_utterance(row: Row, find: Callable[[str], Path]) -> Utterance:
    """Returns the utterance of a row that names its audio file, and perhaps a segment of it."""
    name, times = audio_name(row), _times(row)
    start, end, duration = (times.get(kind) for kind in _TIMES)
    if end is None and start is not None and duration:
        end = start + duration
    segment = None if start is None and end is None else span(start or 0.0, end)
    identifier = name.replace("\\", "/") + (f"@{start}" if start else "")
    return row_utterance(row, find(name), identifier, segment, None if segment else duration)


def row_utterance(
    row: Row,
    audio: Path | Recording,
    default_id: str,
    segment: tuple[float, float | None] | None = None,
    duration: float | None = None,
) -> Utterance:
    fields = schema.parse(_Fields, _fields(row), "", ignore_unknown=True)
    text = fields.text or " ".join(word.word for word in fields.words or ())
    words, guessed = timed_words(text, fields.words or [], segment)
    language = first_value(row, _LANGUAGE)
    return Utterance(
        id=default_id if fields.id is None else str(fields.id).strip(),
        audio=audio,
        speaker=speaker_name(fields.speaker),
        text=text.strip(),
        words=words,
        split=_split(row, fields.split),
        language=language_tag(language) if isinstance(language, str) else "",
        span=segment,
        guessed=guessed,
        duration=duration,
    )


def _fields(row: Row) -> Row:
    text, words = first_value(row, TEXT), row.get("words")
    if isinstance(words, str):
        text = text or words
    if isinstance(words, list) and all(isinstance(word, dict) for word in words):
        words = [{"word": word.get("text")} | word for word in words]
    else:
        words = None
    if text is None and not words and row.keys().isdisjoint(TEXT):
        _refuse_unknown_transcript(row)
    names = {"speaker": _SPEAKER, "id": ID, "split": ("split",)}
    return {"text": text, "words": words} | {k: first_value(row, v) for k, v in names.items()}


def _refuse_unknown_transcript(row: Row) -> None:
    for name, value in row.items():
        if name not in AUDIO + _SPEAKER and isinstance(value, str) and len(value.split()) > 3:
            raise UserError(f"has no 'text'; if '{name}' is the transcript, rename it to that")


def _split(row: Row, given: str | None) -> str | None:
    if split := named_split(given):
        return split
    other = first_value(row, ("subset", "set", "partition"))  # These may mean other things too.
    return usual_split(other) if isinstance(other, str) else None


def _times(row: Row) -> dict[str, float]:
    times = {}
    for name in (name for name in _TIME_COLUMNS if name in row):
        kind, per_second = _TIME_COLUMNS[name]
        if kind not in times and (value := first_value(row, [name])) is not None:
            try:
                times[kind] = seconds(value) / per_second
            except ValueError:
                if kind != "duration" or "start" in times:  # Alone, it is only a description.
                    raise UserError(f"{name}: {value!r} is not a time in seconds") from None
    return times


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


_DELIMITERS = "\t|;,"
_TITLE_LINES, _SAMPLE_LINES, _CELL_LINES = 20, 200, 50
_Line = tuple[str, str] | Problem


@dataclass(frozen=True)
class Layout:
    delimiter: str
    columns: tuple[str, ...]
    header: int | None  # Among the lines that are not blank.


def cells(line: str, delimiter: str, width: int | None = None) -> list[str]:
    """LJSpeech and Common Voice hold bare quotation marks, which a CSV parser would swallow."""
    bare = [cell.strip() for cell in line.split(delimiter)]
    escapes = line.startswith('"') or '""' in line or (width and len(bare) > width)
    if '"' not in line or (delimiter == "|" and not escapes):
        return bare
    try:
        parsed = _parsed(line, delimiter)
        if width is None or len(parsed) == width or len(bare) != width:
            return parsed
    except csv.Error:
        pass
    quoted = (re.fullmatch(r'"((?:[^"]|"")*+)"', cell) for cell in bare)
    return [x[1].replace('""', '"') if x else cell for x, cell in zip(quoted, bare, strict=True)]


def _parsed(line: str, delimiter: str) -> list[str]:
    rows = csv.reader([line.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in next(rows)]


def _ends_in_a_quoted_cell(line: str, delimiter: str) -> bool:
    try:
        _parsed(line, delimiter)
    except csv.Error as error:
        return "end of data" in str(error)
    return False


def find_layout(path: Path) -> Layout | None:
    """The header may lie below a title. Without one, the first column names the audio."""
    lines = [x[1] for x in itertools.islice(_lines(path), _SAMPLE_LINES)]
    headers = [
        Layout(delimiter, names, number)
        for number, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in _DELIMITERS
        if (names := _header(line, delimiter)) and not set(names).isdisjoint(AUDIO + ID)
    ]
    for header in headers:
        if not set(header.columns).isdisjoint(TEXT):
            return header
    first_row, headerless = _headerless(path, lines)
    above = (x for x in headers if (x.header or 0) < first_row)
    return next((x for x in above if not set(x.columns).isdisjoint(AUDIO)), headerless)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    return (line for line in numbered_lines(path, "\n") if not isinstance(line, Problem))


def _header(line: str, delimiter: str) -> tuple[str, ...]:
    names = _trimmed(cells(line, delimiter))
    return () if any(map(is_audio, names)) else tuple(map(column_name, names))


def _trimmed(row: list[str]) -> list[str]:
    while row and not row[-1]:
        row.pop()
    return row


def _headerless(path: Path, lines: list[str]) -> tuple[int, Layout | None]:
    """Returns the first line that starts with an audio file's name, and the layout it suggests."""
    finder = AudioFinder(path)
    for (number, line), delimiter in itertools.product(
        enumerate(lines[:_TITLE_LINES]), _DELIMITERS
    ):
        name, *rest = cells(line, delimiter)
        if rest and (is_audio(name) or finder.nearby(name)):
            rows = [_trimmed(cells(line, delimiter)) for line in lines]
            widths = {len(row) for row in rows}
            # A third cell in only some rows is an empty column, or else a comma in the text.
            has_three = 3 in widths and (delimiter in "\t|" or 2 not in widths)
            columns = _guess_columns([row for row in rows if len(row) == 3]) if has_three else ()
            return number, Layout(delimiter, ("audio", *(columns or ["text"])), None)
    return len(lines), None


def _guess_columns(rows: list[list[str]]) -> tuple[str, str]:
    """LJSpeech has a transcript and its normalised form; VITS and Piper have a speaker and one."""

    def names_speakers(name_column: int, text_column: int) -> bool:
        names, texts = ({row[column] for row in rows} for column in (name_column, text_column))
        if any(" " in name for name in names):
            return False
        return any(" " in text for text in texts) or 2 * len(names) <= len(texts)

    if names_speakers(1, 2):
        return "speaker", "text"
    return ("text", "speaker") if names_speakers(2, 1) else ("rawtext", "text")


def table_rows(path: Path, layout: Layout | None) -> Iterator[tuple[str, Row] | Problem]:
    if layout is None:
        if isinstance(first := next(numbered_lines(path), None), Problem):
            raise UserError(first.message)
        raise UserError(
            f"{path}: needs a header with columns such as 'audio' and 'text', "
            "or rows that start with the name of an audio file in or below its folder"
        )
    lines, columns = numbered_lines(path, "\n"), layout.columns
    if layout.header is not None:
        readable = (line for line in lines if not isinstance(line, Problem))
        next(itertools.islice(readable, layout.header, None))
    for line in _whole_records(lines, layout):
        if isinstance(line, Problem):
            yield line
            continue
        row = _trimmed(cells(line[1], layout.delimiter, len(columns)))
        is_comment = len(row) == 1 and row[0].startswith(("#", "sep=")) and not is_audio(row[0])
        if len(row) > len(columns):
            cause = f"put quotation marks around a cell that holds {layout.delimiter!r}"
            yield Problem(f"{line[0]}: has {len(row)} cells for {len(columns)} columns; {cause}")
        elif row and not is_comment and not _repeats_header(row, columns):
            yield line[0], dict(itertools.zip_longest(columns, row, fillvalue=""))


def _repeats_header(row: list[str], columns: tuple[str, ...]) -> bool:
    return all(
        column_name(cell) == name
        for cell, name in itertools.zip_longest(row, columns, fillvalue="")
    )


def _whole_records(lines: Iterator[_Line], layout: Layout) -> Iterator[_Line]:
    """Joins the lines of a cell that holds line breaks. A stray quote never swallows a row."""
    ahead, delimiter = deque[_Line](), layout.delimiter

    def is_row(line: str) -> bool:
        row = cells(line, delimiter)
        return len(row) >= len(layout.columns) and (delimiter in "\t|" or any(map(is_audio, row)))

    while item := ahead.popleft() if ahead else next(lines, None):
        if (
            isinstance(item, tuple)
            and '"' in item[1]
            and _ends_in_a_quoted_cell(item[1], delimiter)
        ):
            ahead.extend(itertools.islice(lines, _CELL_LINES - len(ahead)))
            joined = item[1]
            for count, following in enumerate(ahead, start=1):
                if isinstance(following, Problem) or (is_row(item[1]) and is_row(following[1])):
                    break
                if not _ends_in_a_quoted_cell(joined := f"{joined} {following[1]}", delimiter):
                    item, ahead = (item[0], joined), deque(itertools.islice(ahead, count, None))
                    break
        yield item
