"""Corpora whose transcript files give one utterance per line, by its audio file's name."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from unistream_jax.corpora.audio_index import is_audio, list_files
from unistream_jax.corpora.text_files import numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance


class Entry(NamedTuple):
    name: str
    speaker: str
    text: str
    split: str | None


def read_transcripts(
    root: Path, suffixes: tuple[str, ...], parse: Callable[[Path, str], Entry | Problem]
) -> Iterator[Utterance | Problem]:
    """Audio is found by name, wherever it lies and whatever format it was converted to."""
    files = list_files(root)
    audio = {path.stem.lower(): path for path in files if is_audio(path)}
    transcripts = [path for path in files if path.name.lower().endswith(suffixes)]
    unlisted = dict(audio) if transcripts else {}
    for transcript in transcripts:
        for item in numbered_lines(transcript):
            if isinstance(item, Problem):
                yield item
                continue
            origin, line = item
            entry = parse(transcript, line)
            if isinstance(entry, Problem):
                yield Problem(f"{origin}: {entry.message}")
            elif (name := entry.name.lower()) in audio:
                unlisted.pop(name, None)
                yield Utterance(name, audio[name], entry.speaker, entry.text, split=entry.split)
            else:
                yield Problem(f"{origin}: no audio file is named {entry.name}")
    yield from (Problem(f"{path}: no transcript lists it") for path in unlisted.values())
