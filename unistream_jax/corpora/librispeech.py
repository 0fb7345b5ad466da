"""LibriSpeech: `<speaker>/<chapter>/` folders, each with one `.trans.txt` file."""

from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpora.transcripts import Entry, read_transcripts
from unistream_jax.corpora.utterance import Problem, Utterance, libri_split


def read_librispeech(root: Path) -> Iterator[Utterance | Problem]:
    return read_transcripts(root, (".trans.txt",), _entry)


def _entry(transcript: Path, line: str) -> Entry:
    name, *words = line.split()
    split = libri_split(transcript.absolute().parent.parent.parent.name)
    return Entry(name, name.split("-")[0], " ".join(words), split)
