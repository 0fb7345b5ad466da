"""A plain folder of audio. `a.txt` beside `a.wav` is its transcript; its folder is its speaker."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from unistream_jax.corpora.audio_index import is_audio, list_files
from unistream_jax.corpora.text_files import numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance

_UNREADABLE_AUDIO = (".m4a", ".aac", ".wma", ".webm")


def read_folder(root: Path) -> Iterator[Utterance | Problem]:
    files = list_files(root)
    transcripts = {_key(path): path for path in files if path.suffix.lower() == ".txt"}
    for path in files:
        if path.suffix.lower() in _UNREADABLE_AUDIO:
            yield Problem(f"{path}: this audio format cannot be read; convert it to FLAC or WAV")
        if not is_audio(path):
            continue
        lines = list(numbered_lines(transcripts[_key(path)])) if _key(path) in transcripts else []
        if problems := [line for line in lines if isinstance(line, Problem)]:
            yield problems[0]
            continue
        name = path.relative_to(root)
        speaker = name.parts[0] if len(name.parts) > 1 else root.resolve().name
        text = " ".join(line[1] for line in lines if not isinstance(line, Problem))
        yield Utterance(name.as_posix(), path, speaker, text)


def read_named(root: Path) -> Iterator[Utterance | Problem]:
    """The same, but a file's name starts with its speaker: `103-1240.flac`, `p225_001.wav`."""
    for item in read_folder(root):
        if isinstance(item, Problem):
            yield item
        else:
            speaker = re.split(r"[-_ ]", Path(item.id).stem)[0].lower()
            yield replace(item, speaker=speaker)


def _key(path: Path) -> tuple[Path, str]:
    return path.parent, path.stem.lower()
