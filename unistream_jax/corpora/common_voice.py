"""Common Voice: a tab-separated table beside `clips/`, for each language."""

import re
from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpora.text_files import numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance
from unistream_jax.errors import UserError

_COLUMNS = ("client_id", "path", "sentence")
_HELD_OUT = {"dev": "validation", "test": "test"}


def read_common_voice(source: Path) -> Iterator[Utterance | Problem]:
    """`source` is one table, or a language's folder, which stands for its `validated.tsv`."""
    table = source / "validated.tsv" if source.is_dir() else source
    split, header = _HELD_OUT.get(table.stem.lower()), None
    for item in numbered_lines(table, edges="\n"):
        if isinstance(item, Problem):
            yield item
            continue
        origin, cells = item[0], [_unquoted(cell.strip()) for cell in item[1].split("\t")]
        if header is None:
            header = [cell.lower() for cell in cells]
            if missing := [name for name in _COLUMNS if name not in header]:
                raise UserError(f"{origin}: the tab-separated header has no column '{missing[0]}'")
            continue
        row = dict(zip(header, cells, strict=False))
        if len(cells) > len(header) or not all(row.get(name) for name in _COLUMNS):
            yield Problem(f"{origin}: needs {', '.join(_COLUMNS)} in the header's columns")
            continue
        language = row.get("locale", "").lower()
        yield Utterance(
            id=row["path"],
            audio=table.parent / "clips" / row["path"],
            speaker=row["client_id"].lower(),
            text=row["sentence"],
            split=split,
            language=language,
        )


def _unquoted(cell: str) -> str:
    """A spreadsheet quotes cells. The original tables hold bare quotation marks, unlike CSV."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell
