"""lhotse's manifests: cuts, supervisions beside their recordings, or Shar folders.

Each supervision is an utterance; so is a cut that has none.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import Archives, find_audio, list_files
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.given_times import span, with_given_times
from unistream_jax.corpus.readers.json_stream import json_lines, json_records
from unistream_jax.corpus.readers.manifests import read_each
from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.text_files import each
from unistream_jax.data.utterance import Problem, Utterance, Word, language_tag, speaker_name
from unistream_jax.errors import UserError

_ENDINGS = (".jsonl", ".jsonl.gz", ".json", ".json.gz")


@dataclass(frozen=True)
class _Source:
    type: str
    channels: list[int]
    source: Any = ""


@dataclass(frozen=True)
class _Recording:
    id: str
    sources: list[_Source]
    transforms: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class _Supervision:
    id: str
    start: float
    duration: float
    recording_id: str = ""
    channel: int | list[int] = 0
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    alignment: dict[str, list[Any]] | None = None
    custom: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Cut:
    id: str
    type: str = "MonoCut"
    start: float = 0.0
    duration: float = 0.0
    channel: int | list[int] = 0
    supervisions: list[_Supervision] = field(default_factory=list)
    recording: _Recording | None = None


@with_splits
def read_lhotse(source: Path) -> Items:
    """A folder stands for its cuts, or if it has none, for its supervisions."""
    manifests = [source]
    if source.is_dir():
        found = list(list_files(source, *_ENDINGS))
        manifests = _named(found, "cuts") or _named(found, "supervisions")

    def read(path: Path) -> Items:
        return _read_supervisions(path) if _named([path], "supervisions") else _read_cuts(path)

    return read_each(source, manifests, read)


def _named(paths: list[Path], kind: str) -> list[Path]:
    return [path for path in paths if kind in path.name.lower()]


def _read_supervisions(path: Path) -> Iterator[Utterance | Problem]:
    wanted = path.name.lower().replace("supervisions", "recordings")
    beside = [other for other in path.parent.iterdir() if other.name.lower() == wanted]
    if not beside:
        raise UserError(f"{path}: needs {wanted} beside it")
    recordings = DiskTable()
    for item in json_lines(beside[0], _Recording, asdict):
        if isinstance(item, Problem):
            yield item
        else:
            recordings.add(item["id"], item)

    def utterance(entry: _Supervision) -> Utterance:
        if (fields := recordings.get(entry.recording_id)) is None:
            raise UserError(f"{beside[0].name} has no recording {entry.recording_id}")
        recording = schema.parse(_Recording, fields, "")
        return _utterance(entry, _audio(recording, entry.channel, path), recording.id, 0.0)

    yield from json_lines(path, _Supervision, utterance)


def _read_cuts(path: Path) -> Iterator[Utterance | Problem]:
    archives = Archives()
    shar = path.with_name(re.sub(r"cuts(\.\d+).*", r"recording\1.tar", path.name, flags=re.I))

    def utterances(fields: dict[str, Any]) -> Items:
        cut = schema.parse(_Cut, fields, "", ignore_unknown=True)
        if cut.type.strip().lower() not in ("monocut", "multicut", "cut"):
            raise UserError(f"{cut.id}: a {cut.type} cannot be read; store its audio with lhotse")
        if not (cut.recording and cut.recording.sources):
            raise UserError(f"{cut.id}: is no cut with a recording")
        recording, whole = cut.recording, _Supervision(cut.id, 0.0, cut.duration, "", cut.channel)

        def utterance(entry: _Supervision) -> Iterator[Utterance]:
            if recording.sources[0].type == "shar":  # The member is the cut's own audio.
                audio, offset = archives.find(shar, Path(cut.id).name), 0.0
            else:
                audio, offset = _audio(recording, entry.channel, path), cut.start
            yield _utterance(entry, audio, recording.id, offset)

        return each(((f"{path}: {x.id}", x) for x in cut.supervisions or [whole]), utterance)

    return each(json_records(path), utterances)


def _audio(recording: _Recording, channel: int | list[int], manifest: Path) -> Recording:
    if changes := {t.get("name") for t in recording.transforms or ()} - {"Resample"}:
        raise UserError(f"{recording.id}: the transform {changes.pop()} is not applied here")
    channels = channel if isinstance(channel, list) else [channel]
    source = next((s for s in recording.sources if set(s.channels) & set(channels)), None)
    if source is None:
        raise UserError(f"{recording.id}: has no channel {channel}")
    if source.type != "file":
        never = ", which is never run" if source.type == "command" else ", not from a file"
        raise UserError(f"{recording.id}: its audio comes from a {source.type}{never}")
    alone = len(channels) == 1 < len(source.channels)
    path = find_audio(str(source.source), manifest)
    return Recording(path, channel=source.channels.index(channels[0]) if alone else None)


def _utterance(entry: _Supervision, audio: Recording, recording: str, offset: float) -> Utterance:
    texts = (entry.custom or {}).get("texts")  # LibriHeavy's: the book's text comes first.
    text = entry.text or (str(texts[0]) if isinstance(texts, list) and texts else "")
    start = round(offset + entry.start, 6)
    return Utterance(
        id=entry.id,
        audio=audio,
        speaker=speaker_name(entry.speaker) or recording.lower(),
        text=text,
        words=_words(entry, text, offset),
        language=language_tag(entry.language),
        span=span(start, start + entry.duration),
    )


def _words(entry: _Supervision, text: str, offset: float) -> tuple[Word, ...] | None:
    """Alignments count from the recording's start. One that does not fit is left to the aligner."""
    with contextlib.suppress(UserError, LookupError, TypeError, ValueError):
        timed = []
        for item in (entry.alignment or {})["word"]:
            keys = ("symbol", "start", "duration") if isinstance(item, dict) else range(3)
            symbol, start, duration = (item[key] for key in keys)
            start = round(start - offset - entry.start, 6)
            timed.append(Word(str(symbol), start, start + duration))
        if timed and timed[-1].end <= entry.duration + 0.05:
            return with_given_times(text, timed)
    return None
