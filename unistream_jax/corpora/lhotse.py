"""lhotse's manifests: cuts, supervisions beside their recordings, or Shar folders.

Each supervision is an utterance; so is a cut that has none.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from unistream_jax import schema
from unistream_jax.audio.recording import Recording
from unistream_jax.corpora.audio_index import Archives, find_audio, list_files
from unistream_jax.corpora.disk_table import DiskTable
from unistream_jax.corpora.given_times import span, with_given_times
from unistream_jax.corpora.json_stream import json_items
from unistream_jax.corpora.text_files import each, json_fields, numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance, Word, language_tag
from unistream_jax.errors import UserError

T = TypeVar("T")
_ENDINGS = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
_HELD_OUT = re.compile(r"(?<![a-z])(dev|valid|validation|test)(?:[-_](?:clean|other))?(?![a-z])")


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


def read_lhotse(source: Path) -> Iterator[Utterance | Problem]:
    """A folder stands for its cuts, or if it has none, for its supervisions."""
    manifests = [source]
    if source.is_dir():
        found = list(list_files(source, *_ENDINGS))
        manifests = _named(found, "cuts") or _named(found, "supervisions")
    for path in manifests:
        read = _read_supervisions if _named([path], "supervisions") else _read_cuts
        held_out = _HELD_OUT.search(path.name.lower())
        split = held_out[0] if held_out else None
        split = "validation" if split in ("dev", "valid") else split
        for item in read(path):
            yield replace(item, split=split) if isinstance(item, Utterance) else item


def _named(paths: list[Path], kind: str) -> list[Path]:
    return [path for path in paths if kind in path.name.lower()]


def _entries(path: Path, kind: type[T]) -> Iterator[tuple[str, T] | Problem]:
    lines = ".jsonl" in path.name.lower()
    for item in numbered_lines(path) if lines else json_items(path, "item"):
        try:
            if isinstance(item, Problem):
                yield item
            elif lines:
                yield item[0], json_fields(kind, item[1])
            else:
                yield item[0], schema.parse(kind, item[1], "", ignore_unknown=True)
        except UserError as error:
            yield Problem(f"{item[0]}: {error}")  # type: ignore[index]


def _read_supervisions(path: Path) -> Iterator[Utterance | Problem]:
    wanted = path.name.lower().replace("supervisions", "recordings")
    beside = [other for other in path.parent.iterdir() if other.name.lower() == wanted]
    if not beside:
        raise UserError(f"{path}: needs {wanted} beside it")
    recordings = DiskTable()
    for item in _entries(beside[0], _Recording):
        if isinstance(item, Problem):
            yield item
        else:
            recordings.add(item[1].id, asdict(item[1]))

    def utterance(entry: _Supervision) -> Iterator[Utterance]:
        if (fields := recordings.get(entry.recording_id)) is None:
            raise UserError(f"{beside[0].name} has no recording {entry.recording_id}")
        recording = schema.parse(_Recording, fields, "")
        yield _utterance(entry, _audio(recording, entry.channel, path), recording.id, 0.0)

    yield from each(_entries(path, _Supervision), utterance)


def _read_cuts(path: Path) -> Iterator[Utterance | Problem]:
    archives = Archives()
    shar = path.with_name(re.sub(r"cuts(\.\d+).*", r"recording\1.tar", path.name, flags=re.I))

    def utterances(cut: _Cut) -> Iterator[Utterance]:
        if cut.type.strip().lower() not in ("monocut", "multicut", "cut"):
            raise UserError(f"{cut.id}: a {cut.type} cannot be read; store its audio with lhotse")
        if not (cut.recording and cut.recording.sources):
            raise UserError(f"{cut.id}: is no cut with a recording")
        whole = _Supervision(cut.id, 0.0, cut.duration, channel=cut.channel)
        for entry in cut.supervisions or [whole]:
            if cut.recording.sources[0].type == "shar":  # The member is the cut's own audio.
                audio, offset = archives.find(shar, Path(cut.id).name), 0.0
            else:
                audio, offset = _audio(cut.recording, entry.channel, path), cut.start
            yield _utterance(entry, audio, cut.recording.id, offset)

    return each(_entries(path, _Cut), utterances)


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
    speaker = recording if entry.speaker in (None, "", "N/A") else str(entry.speaker)
    start = round(offset + entry.start, 6)
    return Utterance(
        id=entry.id,
        audio=audio,
        speaker=speaker.strip().lower(),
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
