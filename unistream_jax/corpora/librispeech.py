"""LibriSpeech: `<speaker>/<chapter>/` folders, each with one `.trans.txt` file."""

from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpora.transcripts import Entry, read_transcripts
from unistream_jax.corpora.utterance import Problem, Utterance

_HELD_OUT = ("dev-clean", "dev-other", "test-clean", "test-other")


def read_librispeech(root: Path) -> Iterator[Utterance | Problem]:
    """The `dev-*` and `test-*` subsets become splits of those names, so nothing trains on them."""
    return read_transcripts(root, (".trans.txt",), _entry)


def _entry(transcript: Path, line: str) -> Entry:
    name, *words = line.split()
    subset = transcript.absolute().parent.parent.parent.name.lower()
    split = subset if subset.startswith(_HELD_OUT) else None
    return Entry(name, name.split("-")[0], " ".join(words), split)
