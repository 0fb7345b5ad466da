"""Reads Seed-TTS-eval's lists: `id|prompt text|prompt audio|text`, and their other forms."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unistream_jax.corpus.readers.audio_index import find_audio
from unistream_jax.corpus.readers.delimited import cells
from unistream_jax.corpus.readers.text_files import each, numbered_lines
from unistream_jax.data.utterance import Problem
from unistream_jax.errors import UserError


class Line(NamedTuple):
    id: str
    text: str
    prompt: Path | None
    recording: Path | None


def read_seed_list(path: Path) -> list[Line]:
    """A bad line is an error, since a benchmark without it would be another benchmark."""
    lines: dict[str, Line] = {}

    def parse(line: str) -> Iterator[Line]:
        match cells(line, "|"):
            case [name, text]:
                files: list[str] = []
            case [name, text, prompt]:
                files = [prompt]
            case [name, _, prompt, text, *recording] if len(recording) < 2:
                files = [prompt, *recording]
            case _:
                raise UserError("expected 'id|prompt text|prompt audio|text'")
        if (name := name.removesuffix(".wav")) in lines or not name:
            raise UserError(f"the id '{name}' is empty, or listed more than once")
        paths = [find_audio(file, path, False) if file else None for file in (*files, "", "")]
        yield Line(name, text, paths[0], paths[1])

    for item in each(numbered_lines(path), parse):
        if isinstance(item, Problem):
            raise UserError(item.message)
        lines[item.id] = item
    if not lines:
        raise UserError(f"{path}: lists nothing")
    return list(lines.values())
