"""Reads CSV, TSV and pipe-separated tables, as spreadsheets save them and as scripts print them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import AudioFinder, is_audio
from unistream_jax.corpus.readers.rows import AUDIO, ID, TEXT, Row, column_name
from unistream_jax.corpus.readers.text_files import numbered_lines
from unistream_jax.data.utterance import Problem
from unistream_jax.errors import UserError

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
