"""LibriSpeech: `<speaker>/<chapter>/` folders, each with one `.trans.txt` file."""

from pathlib import Path

from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.transcripts import Entry, read_transcripts


@with_splits
def read_librispeech(root: Path) -> Items:
    return read_transcripts(root, (".trans.txt",), _entry)


def _entry(line: str) -> Entry:
    name, *words = line.split()
    return Entry(name, name.split("-")[0], " ".join(words))
