"""CSV and TSV manifests, and lists without a header such as LJSpeech's `metadata.csv`."""

from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpus.readers.audio_index import AudioFinder, full_path
from unistream_jax.corpus.readers.delimited import find_layout, table_rows
from unistream_jax.corpus.readers.manifests import find_manifests, read_each
from unistream_jax.corpus.readers.rows import AUDIO, ID, TEXT, Row, first_value, listed_utterance
from unistream_jax.corpus.readers.split_names import Items, is_split_folder, with_splits
from unistream_jax.corpus.readers.text_files import each
from unistream_jax.data.utterance import Utterance


@with_splits
def read_tables(source: Path) -> Items:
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
