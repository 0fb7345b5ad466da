"""Settles what a corpus holds twice: the same speech, or one id for different speech."""

import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from unistream_jax.corpus.readers.audio_index import ParquetCell, full_name
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.split_names import strictness
from unistream_jax.corpus.readers.splits import Candidate
from unistream_jax.data.utterance import Utterance
from unistream_jax.errors import UserError

_Entry = dict[str, Any]  # An utterance as JSON.
_WINDOW_SECONDS, _LONGEST_SECONDS, _OVERLAP_SECONDS = 300, 600, 0.25


class Origin(NamedTuple):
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
        """The stretches of the recording that it touches."""
        first, last = (int(time // _WINDOW_SECONDS) for time in (self.start, self.end))
        return [f"{self.stem} {self.channel} {number}" for number in range(first, last + 1)]


class Repeats:
    def __init__(self) -> None:
        self._given = DiskTable()  # The most strictly held-out listing of each piece of speech.
        self._held_out = DiskTable()  # The held-out segments in each stretch of a recording.
        self._first_uses, self._shared_ids = DiskTable(), DiskTable()
        self._kept, self._first_ids = DiskTable(), DiskTable()

    def note(self, item: Utterance) -> Origin:
        """Call it with the whole corpus before `settle`."""
        stem, suffix = posixpath.splitext(full_name(item.location))
        if isinstance(item.audio, ParquetCell):  # Rows may share a name.
            stem += f"#{item.audio.row}"
        start, end = item.span or (0.0, None)
        times = start, min(end or start + _LONGEST_SECONDS, start + _LONGEST_SECONDS)
        manifest = full_name(item.manifest) if item.manifest else ""
        origin = Origin(manifest, stem, suffix, getattr(item.audio, "channel", None), *times)
        for window in origin.windows() if item.split not in (None, "train") else ():
            if [manifest, *times] not in (segments := self._held_out.get(window, [])):
                self._held_out.put(window, [*segments, [manifest, *times]])
        if item.split and strictness(item.split) > strictness(
            self._given.get(origin.speech, [None])[0]
        ):
            self._given.put(origin.speech, [item.split, item.id, origin])
        if not self._first_uses.add(item.id, [origin.manifest, origin.audio]):
            theirs, audio = self._first_uses.get(item.id)
            if theirs != manifest and audio != origin.audio:
                self._shared_ids.add(item.id, True)
        return origin

    def settle(self, entry: _Entry, origin: Origin) -> _Entry | None:
        """The entry under an id of its own, or None if another manifest already supplies it."""
        split, identifier, other = self._given.get(origin.speech, [None] * 3)
        if strictness(split) > strictness(entry["split"]):
            if (other := Origin(*other)).suffix != origin.suffix:
                entry["split"] = split
            elif other.manifest != origin.manifest or identifier == entry["id"]:
                return None
        if entry["split"] in (None, "train") and self._overlaps_held_out(origin):
            raise UserError("left out of train, as another manifest holds out a part of it")
        ours = [origin.manifest, origin.audio, entry["split"], hash(entry["text"])]
        for name in self._names(entry, origin):
            if self._kept.add(name, ours):
                return entry | {"id": name}
            theirs = self._kept.get(name)
            if theirs[0] != ours[0] and theirs[1:] == ours[1:]:
                return None
            if theirs[0] == ours[0] or theirs[1:3] == ours[1:3]:
                break
        raise UserError("listed more than once")

    def _overlaps_held_out(self, ours: Origin) -> bool:
        windows = ours.windows() if len(self._held_out) else ()
        return any(
            manifest != ours.manifest
            and min(end, ours.end) - max(start, ours.start) > _OVERLAP_SECONDS
            for window in windows
            for manifest, start, end in self._held_out.get(window, [])
        )

    def _names(self, entry: _Entry, origin: Origin) -> Iterator[str]:
        """An id that manifests share gets the name of its manifest's folder, or of its shard."""
        if not self._shared_ids.get(entry["id"]):
            yield entry["id"]
        manifest = PurePosixPath(origin.manifest)
        holds_audio = origin.stem.startswith(f"{origin.manifest}/")
        nearest = manifest.stem if holds_audio else manifest.parent.name
        for prefix in (nearest, "/".join(manifest.parts[-3:]), origin.manifest):
            yield f"{prefix}/{entry['id']}"

    def candidate(self, entry: _Entry, origin: Origin) -> Candidate:
        """Copies of one piece of speech go by the first one's id, so they land on one side."""

        def first_id(key: str) -> str:
            is_new = self._first_ids.add(key, entry["id"])
            return entry["id"] if is_new else self._first_ids.get(key)

        speaker = entry["speaker"] or first_id(origin.stem).lower()
        return Candidate(entry["split"], speaker, first_id(origin.speech))
