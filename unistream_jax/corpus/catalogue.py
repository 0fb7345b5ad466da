"""Turns a corpus of any size into lists of work without duplicates, in constant memory."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from unistream_jax.audio.recording import Recording
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.corpus.readers.audio_index import ParquetCell, full_name
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.split_names import Candidate, Validation, strictness
from unistream_jax.data.utterance import Problem, Utterance, Word
from unistream_jax.errors import UserError
from unistream_jax.locations import locate

Listed = dict[str, Any]  # An utterance or a problem, as JSON.
_WINDOW_SECONDS, _LONGEST_SECONDS, _OVERLAP_SECONDS = 300, 600, 0.25
_SPLIT_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


class _Origin(NamedTuple):
    """Where an utterance comes from: its manifest, and its span of a recording."""

    manifest: str
    stem: str  # The recording, which `a.wav` shares with `a.flac`.
    suffix: str
    channel: int | None
    start: float
    end: float

    @property
    def speech(self) -> str:
        return f"{self.stem} {self.channel} {self.start:.3f}"

    @property
    def audio(self) -> str:
        return f"{self.speech} {self.suffix}"

    def windows(self) -> list[str]:
        """Returns the keys of the fixed time windows that the utterance touches."""
        first, last = (int(time // _WINDOW_SECONDS) for time in (self.start, self.end))
        return [f"{self.stem} {self.channel} {number}" for number in range(first, last + 1)]


class _Deduplicator:
    """Resolves what a corpus holds twice: the same speech, or one id for different speech."""

    def __init__(self) -> None:
        self._given = DiskTable()  # The most strictly held-out listing of each piece of speech.
        self._held_out = DiskTable()  # The held-out segments in each stretch of a recording.
        self._first_uses, self._shared_ids = DiskTable(), DiskTable()
        self._kept, self._first_ids = DiskTable(), DiskTable()

    def note(self, item: Utterance) -> _Origin:
        """Records an utterance. The whole corpus must be noted before `resolve` is called."""
        stem, suffix = posixpath.splitext(full_name(item.location))
        if isinstance(item.audio, ParquetCell):  # Rows may share a name.
            stem += f"#{item.audio.row}"
        start, end = item.span or (0.0, None)
        times = start, min(end or start + _LONGEST_SECONDS, start + _LONGEST_SECONDS)
        manifest = full_name(item.manifest) if item.manifest else ""
        origin = _Origin(manifest, stem, suffix, getattr(item.audio, "channel", None), *times)
        for window in origin.windows() if item.split not in (None, "train") else ():
            if [manifest, *times] not in (segments := self._held_out.get(window, [])):
                self._held_out.put(window, [*segments, [manifest, *times]])
        if item.split and strictness(item.split) > strictness(
            self._given.get(origin.speech, [None])[0]
        ):
            self._given.put(origin.speech, [item.split, item.id, origin])
        if not self._first_uses.add(item.id, [origin.manifest, origin.audio]):
            earlier, audio = self._first_uses.get(item.id)
            if earlier != manifest and audio != origin.audio:
                self._shared_ids.add(item.id, True)
        return origin

    def resolve(self, entry: Listed, origin: _Origin) -> Listed | None:
        """Returns the entry under a unique id, or None if another manifest already supplies it."""
        split, identifier, other = self._given.get(origin.speech, [None] * 3)
        if strictness(split) > strictness(entry["split"]):
            if (other := _Origin(*other)).suffix != origin.suffix:
                entry["split"] = split
            elif other.manifest != origin.manifest or identifier == entry["id"]:
                return None
        if entry["split"] in (None, "train") and self._overlaps_held_out(origin):
            raise UserError("left out of train, as another manifest holds out a part of it")
        current = [origin.manifest, origin.audio, entry["split"], hash(entry["text"])]
        for name in self._names(entry, origin):
            if self._kept.add(name, current):
                return entry | {"id": name}
            earlier = self._kept.get(name)
            if earlier[0] != current[0] and earlier[1:] == current[1:]:
                return None
            if earlier[0] == current[0] or earlier[1:3] == current[1:3]:
                break
        raise UserError("listed more than once")

    def _overlaps_held_out(self, current: _Origin) -> bool:
        windows = current.windows() if len(self._held_out) else ()
        return any(
            manifest != current.manifest
            and min(end, current.end) - max(start, current.start) > _OVERLAP_SECONDS
            for window in windows
            for manifest, start, end in self._held_out.get(window, [])
        )

    def _names(self, entry: Listed, origin: _Origin) -> Iterator[str]:
        """An id that manifests share gets the name of its manifest's folder, or of its shard."""
        if not self._shared_ids.get(entry["id"]):
            yield entry["id"]
        manifest = PurePosixPath(origin.manifest)
        holds_audio = origin.stem.startswith(f"{origin.manifest}/")
        nearest = manifest.stem if holds_audio else manifest.parent.name
        for prefix in (nearest, "/".join(manifest.parts[-3:]), origin.manifest):
            yield f"{prefix}/{entry['id']}"

    def candidate(self, entry: Listed, origin: _Origin) -> Candidate:
        """Copies of one piece of speech go by the first one's id, so they land on one side."""

        def first_id(key: str) -> str:
            is_new = self._first_ids.add(key, entry["id"])
            return entry["id"] if is_new else self._first_ids.get(key)

        speaker = entry["speaker"] or first_id(origin.stem).lower()
        return Candidate(entry["split"], speaker, first_id(origin.speech))


def catalogue(
    items: Iterable[Utterance | Problem], validation: Validation
) -> Iterator[list[Listed]]:
    """Yields a list for each file to decode, with its segments in order and their splits."""
    duplicates, resolved = _Deduplicator(), DiskTable()
    for number, (first, entry, origin) in enumerate(_by_file(items, duplicates).values()):
        candidate = None
        try:
            if origin:
                if not (entry := duplicates.resolve(entry, _Origin(*origin))):
                    continue
                validation.note(candidate := duplicates.candidate(entry, _Origin(*origin)))
        except UserError as error:
            entry = _listed(Problem(f"{entry['id']}: {error}"))
        resolved.add((number,), [first, entry, candidate])
    for _, group in itertools.groupby(resolved.values(), lambda each: each[0]):
        listing, recording = [], None
        for _, entry, candidate in group:
            if candidate:
                # With no speaker named, only a recording's own segments share a voice for sure.
                recording = recording or entry["id"].lower()
                entry["speaker"] = entry["speaker"] or recording
                entry["split"] = validation.split(*candidate)
            listing.append(entry)
        yield listing


def _by_file(items: Iterable[Utterance | Problem], duplicates: _Deduplicator) -> DiskTable:
    ordered, recordings = DiskTable(), DiskTable()
    for number, item in enumerate(items):
        if isinstance(item, Utterance) and not _SPLIT_NAME.fullmatch(item.split or "train"):
            item = Problem(f"{item.id}: a split's name holds only a-z, 0-9, '-', '_' and '.'")
        first, start, entry, origin = number, 0, _listed(item), None
        if isinstance(item, Utterance):
            origin = duplicates.note(item)
            if item.span:
                recordings.add(repr(item.audio), number)
                first, start = recordings.get(repr(item.audio)), round(item.span[0] * SAMPLE_RATE)
        ordered.add((first, start, number), [first, entry, origin])
    return ordered


def _listed(item: Utterance | Problem) -> Listed:
    if isinstance(item, Problem):
        return {"problem": item.message}
    audio = Recording(item.audio) if isinstance(item.audio, os.PathLike) else item.audio
    assert isinstance(audio, Recording)
    cell = [audio.column, audio.row] if isinstance(audio, ParquetCell) else []
    return {name: value for name, value in vars(item).items() if name != "manifest"} | {
        "audio": [str(audio.path), audio.member, audio.channel, *cell],
        "words": item.words and [astuple(word) for word in item.words],
    }


def unlisted(entry: Listed) -> Utterance | Problem:
    """Turns an entry of the catalogue back into an utterance or a problem."""
    if "problem" in entry:
        return Problem(entry["problem"])
    path, member, channel, *cell = entry["audio"]
    audio = Recording(locate(path), member, channel)
    if cell:
        audio = ParquetCell(audio.path, member, channel, column=cell[0], row=cell[1])
    words = None if entry["words"] is None else tuple(Word(*word) for word in entry["words"])
    return replace(Utterance(**entry), audio=audio, words=words, guessed=tuple(entry["guessed"]))
