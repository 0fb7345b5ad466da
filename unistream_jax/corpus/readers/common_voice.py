"""Common Voice: tab-separated tables beside `clips/`, for each language."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import by_folder, listing
from unistream_jax.corpus.readers.delimited import find_layout, table_rows
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.manifests import manifest_format, read_each
from unistream_jax.corpus.readers.rows import TEXT, Row, audio_name, first_value, row_utterance
from unistream_jax.corpus.readers.split_names import Items, file_split, strictness, with_splits
from unistream_jax.corpus.readers.text_files import each, open_text
from unistream_jax.data.utterance import Utterance
from unistream_jax.errors import UserError


@with_splits
def read_common_voice(source: Path) -> Items:
    """`source` is one table, a language's folder, or any folder above those."""
    if not source.is_dir():
        return _read_language(source, _tables(listing(source.parent)[0]), [source])
    languages = (_tables(files) for files in by_folder(source))
    return (item for tables in languages for item in _read_language(source, tables, [*tables]))


def _tables(files: list[Path]) -> dict[Path, str]:
    """The tables of checked clips, each with its split: test sets first, and `train` last."""
    found = {}
    for path in (path for path in files if path.suffix.lower() in (".tsv", ".csv", ".txt")):
        split = "train" if path.stem.lower() == "validated" else file_split(path)
        if split and (path.suffix.lower() == ".tsv" or manifest_format(path) == "common_voice"):
            found[path] = split
    return dict(sorted(found.items(), key=lambda table: -strictness(table[1])))


def _read_language(source: Path, tables: dict[Path, str], wanted: list[Path]) -> Items:
    """`validated.tsv` also lists the clips of the other tables."""
    held_out, seen = DiskTable(), DiskTable()
    for path in (path for path in tables if tables[path] != "train"):
        # Not row by row, since a row that cannot be read must still keep its clip out of training.
        with open_text(path) as file:
            for cell in (cell for line in file for cell in re.split(r'[\t|;,"/\\]', line)):
                held_out.add(cell.strip(), tables[path])
    for item in read_each(source, wanted, _utterances):
        if not isinstance(item, Utterance):
            yield item
        elif seen.add(item.id, table := str(item.manifest)) or seen.get(item.id) == table:
            yield replace(item, split=held_out.get(item.id.rpartition("/")[2]))


def _utterances(table: Path) -> Items:
    def utterance(row: Row) -> Iterator[Utterance]:
        if not first_value(row, TEXT):
            raise UserError("needs a sentence")
        name = audio_name(row).replace("\\", "/").removeprefix("clips/")
        # The earliest releases leave out the suffix.
        yield row_utterance(
            row, table.parent / "clips" / (name if "." in name else f"{name}.mp3"), name
        )

    return each(table_rows(table, find_layout(table)), utterance)
