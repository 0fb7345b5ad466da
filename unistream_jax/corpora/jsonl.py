"""A JSON-lines manifest: `audio`, `text`, `speaker`, and optionally `words`, `id` and `split`."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.corpora.text_files import numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance, Word, split_words
from unistream_jax.errors import UserError


@dataclass(frozen=True)
class _TimedWord:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class _Line:
    audio: str
    text: str
    speaker: str | int
    words: list[_TimedWord] | None = None
    id: str | int | None = None
    split: str | None = None
    language: str | None = None


def read_jsonl(manifest: Path) -> Iterator[Utterance | Problem]:
    """Relative audio paths start at the manifest's folder."""
    for item in numbered_lines(manifest):
        try:
            yield item if isinstance(item, Problem) else _utterance(*item, manifest.parent)
        except UserError as error:
            yield Problem(str(error))


def _utterance(origin: str, text: str, root: Path) -> Utterance:
    try:
        fields = json.loads(text, object_hook=_lower_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: not valid JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(fields, dict):
        raise UserError(f"{origin}: each line must be one JSON object")
    line = schema.parse(_Line, fields, origin, ignore_unknown=True)
    return Utterance(
        id=line.audio if line.id is None else str(line.id),
        audio=root / line.audio.strip(),
        speaker=str(line.speaker).strip().lower(),
        text=line.text,
        words=_timed_words(line.text, line.words, origin) if line.words else None,
        split=(line.split or "").strip().lower() or None,
        language=(line.language or "").strip().lower(),
    )


def _lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}


def _timed_words(text: str, timed: list[_TimedWord], origin: str) -> tuple[Word, ...]:
    """The transcript's own spelling with the given times."""
    words = split_words(text)
    timed = [entry for entry in timed if split_words(entry.word)]
    if [_letters(word) for word in words] != [_letters(entry.word) for entry in timed]:
        raise UserError(f"{origin}: 'words' does not list the words of 'text'")
    previous_end = 0.0
    for entry in timed:
        if not (0 <= entry.start <= entry.end < math.inf and entry.end >= previous_end):
            raise UserError(f"{origin}: the times of {entry.word!r} are out of order")
        previous_end = entry.end
    return tuple(Word(w, entry.start, entry.end) for w, entry in zip(words, timed, strict=True))


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))
