"""Turns a manifest's row into an utterance, whichever of the usual names its columns have."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.given_times import TimedWord, seconds, span, timed_words
from unistream_jax.corpus.readers.split_names import named_split, usual_split
from unistream_jax.data.utterance import Utterance, language_tag, speaker_name
from unistream_jax.errors import UserError

Row = dict[str, Any]  # Its keys are as `column_name` gives them.

# In order of preference.
AUDIO = (
    *("audio", "filename", "audiofilepath", "audiopath", "audiofile", "audiofilename", "wav"),
    *("wavpath", "wavfile", "wavfilename", "wavname", "filepath", "path", "file", "clip"),
)
TEXT = (
    *("text", "sentence", "transcription", "transcript", "normalizedtext", "textnormalized"),
    *("normalizedtranscription", "rawtext", "rawtranscription", "textoriginal", "originaltext"),
    *("tgttext", "txt", "wrd"),
)
ID = ("id", "uttid", "utteranceid")
_SPEAKER = ("speaker", "speakerid", "speakername", "spk", "spkid", "clientid")
_LANGUAGE = ("language", "lang", "locale")
_TIMES = {
    "start": ("start", "starttime", "begintime", "begin", "offset"),
    "end": ("end", "endtime", "stop"),
    "duration": ("duration",),
}
_UNITS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1000}
_TIME_COLUMNS = {
    name + unit: (kind, per_second)
    for kind, names in _TIMES.items()
    for name in names
    for unit, per_second in _UNITS.items()
}


@functools.lru_cache(1024)
def column_name(header: str) -> str:
    """`File Name`, `file_name` and `fileName` are one column."""
    return re.sub(r"[\W_]", "", header.lower())


def as_row(fields: Mapping[str, Any]) -> Row:
    """Normalises the keys. Of two that then collide, as `id` and `_id` do, the shorter counts."""
    return {column_name(key): fields[key] for key in sorted(fields, key=len, reverse=True)}


def first_value(row: Row, names: Iterable[str]) -> Any:
    """pandas writes a missing value as NaN, which differs from itself."""
    values = (row.get(name) for name in names)
    return next((x for x in values if x is not None and x != "" and x == x), None)


def audio_name(row: Row) -> str:
    name = first_value(row, AUDIO)
    if isinstance(name, dict):  # As Hugging Face's `datasets` exports it.
        name = name.get("path")
    if not isinstance(name, str) or not name.strip():
        raise UserError("audio: names no audio file")
    return name.strip()


@dataclass(frozen=True)
class _Fields:
    text: str | None
    speaker: str | int | None
    id: str | int | None
    split: str | None
    words: list[TimedWord] | None


def listed_utterance(row: Row, find: Callable[[str], Path]) -> Utterance:
    """Returns the utterance of a row that names its audio file, and perhaps a segment of it."""
    name, times = audio_name(row), _times(row)
    start, end, duration = (times.get(kind) for kind in _TIMES)
    if end is None and start is not None and duration:
        end = start + duration
    segment = None if start is None and end is None else span(start or 0.0, end)
    identifier = name.replace("\\", "/") + (f"@{start}" if start else "")
    return row_utterance(row, find(name), identifier, segment, None if segment else duration)


def row_utterance(
    row: Row,
    audio: Path | Recording,
    default_id: str,
    segment: tuple[float, float | None] | None = None,
    duration: float | None = None,
) -> Utterance:
    fields = schema.parse(_Fields, _fields(row), "", ignore_unknown=True)
    text = fields.text or " ".join(word.word for word in fields.words or ())
    words, guessed = timed_words(text, fields.words or [], segment)
    language = first_value(row, _LANGUAGE)
    return Utterance(
        id=default_id if fields.id is None else str(fields.id).strip(),
        audio=audio,
        speaker=speaker_name(fields.speaker),
        text=text.strip(),
        words=words,
        split=_split(row, fields.split),
        language=language_tag(language) if isinstance(language, str) else "",
        span=segment,
        guessed=guessed,
        duration=duration,
    )


def _fields(row: Row) -> Row:
    text, words = first_value(row, TEXT), row.get("words")
    if isinstance(words, str):
        text = text or words
    if isinstance(words, list) and all(isinstance(word, dict) for word in words):
        words = [{"word": word.get("text")} | word for word in words]
    else:
        words = None
    if text is None and not words and row.keys().isdisjoint(TEXT):
        _refuse_unknown_transcript(row)
    names = {"speaker": _SPEAKER, "id": ID, "split": ("split",)}
    return {"text": text, "words": words} | {k: first_value(row, v) for k, v in names.items()}


def _refuse_unknown_transcript(row: Row) -> None:
    for name, value in row.items():
        if name not in AUDIO + _SPEAKER and isinstance(value, str) and len(value.split()) > 3:
            raise UserError(f"has no 'text'; if '{name}' is the transcript, rename it to that")


def _split(row: Row, given: str | None) -> str | None:
    if split := named_split(given):
        return split
    other = first_value(row, ("subset", "set", "partition"))  # These may mean other things too.
    return usual_split(other) if isinstance(other, str) else None


def _times(row: Row) -> dict[str, float]:
    times = {}
    for name in (name for name in _TIME_COLUMNS if name in row):
        kind, per_second = _TIME_COLUMNS[name]
        if kind not in times and (value := first_value(row, [name])) is not None:
            try:
                times[kind] = seconds(value) / per_second
            except ValueError:
                if kind != "duration" or "start" in times:  # Alone, it is only a description.
                    raise UserError(f"{name}: {value!r} is not a time in seconds") from None
    return times
