"""Corpora whose transcript files give one utterance per line, by its audio file's name."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from unistream_jax.audio.files import AUDIO_SUFFIXES
from unistream_jax.corpus.readers.audio_index import list_files
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.manifests import read_each
from unistream_jax.corpus.readers.text_files import each, numbered_lines
from unistream_jax.data.utterance import Problem, Utterance
from unistream_jax.errors import UserError
from unistream_jax.locations import locate


class Entry(NamedTuple):
    name: str
    speaker: str
    text: str


def read_transcripts(
    root: Path, suffixes: tuple[str, ...], parse: Callable[[str], Entry]
) -> Iterator[Utterance | Problem]:
    """Audio is found by name, wherever it lies and whatever format it was converted to."""
    unlisted = DiskTable()
    for path in list_files(root, *AUDIO_SUFFIXES):
        unlisted.add(path.stem.lower(), str(path))

    def utterance(line: str) -> Iterator[Utterance]:
        entry = parse(line)
        if not (audio := unlisted.pop(name := entry.name.lower())):
            raise UserError(f"no audio file is named {entry.name}, or it is listed twice")
        yield Utterance(name, locate(audio), entry.speaker, entry.text)

    transcripts = list(list_files(root, *suffixes))
    yield from read_each(root, transcripts, lambda path: each(numbered_lines(path), utterance))
    if transcripts:
        yield from (Problem(f"{path}: no transcript lists it") for path in unlisted.values())
