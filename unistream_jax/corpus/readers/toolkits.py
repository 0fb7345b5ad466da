"""Reads the manifests of the speech toolkits Kaldi, NeMo and lhotse."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import find_audio, list_files, listing
from unistream_jax.corpus.readers.disk_table import DiskTable
from unistream_jax.corpus.readers.given_times import seconds, span, with_given_times
from unistream_jax.corpus.readers.manifests import find_manifests, read_each
from unistream_jax.corpus.readers.split_names import named_split
from unistream_jax.corpus.readers.text_files import (
    each,
    json_lines,
    json_records,
    keyed,
    numbered_lines,
)
from unistream_jax.corpus.readers.webdataset import archive_finder
from unistream_jax.data.utterance import Items, Problem, Utterance, Word, language_tag, speaker_name
from unistream_jax.errors import UserError

_KALDI_TABLES = ("wav.scp", "text", "utt2spk")
_LHOTSE_ENDINGS = (".jsonl", ".jsonl.gz", ".json", ".json.gz")


def read_kaldi(source: Path) -> Items:
    """Reads Kaldi data folders: `wav.scp`, and perhaps `segments`, `text` and `utt2spk`."""
    if source.is_file():
        return _kaldi_folder(source)
    found: list[Path] = []
    for path in list_files(source, "wav.scp"):
        # Those inside another, such as `split4/1`, repeat it, and `local` holds drafts.
        is_copy = found and found[-1].parent in path.parents
        if path.name.lower() == "wav.scp" and not (is_copy or source / "local" in path.parents):
            found.append(path)
    if not found:
        raise UserError(f"{source}: has no wav.scp")
    return read_each(source, found, _kaldi_folder)


def _kaldi_folder(scp: Path) -> Items:
    """Without `utt2spk`, each recording counts as a speaker."""
    files = {path.name.lower(): path for path in listing(scp.parent)[0]} | {"wav.scp": scp}
    tables = {name: DiskTable() for name in _KALDI_TABLES}
    for name in (name for name in _KALDI_TABLES if name in files):
        for item in numbered_lines(files[name]):
            if isinstance(item, Problem):
                yield item
                continue
            key, value = keyed(item[1])
            if not tables[name].add(key, [key, value]):
                yield Problem(f"{item[0]}: {key} is listed more than once")

    def utterance(line: str) -> Iterator[Utterance]:
        key, rest = keyed(line)
        _, text = tables["text"].pop(key) or (key, "")
        recording, times, channel = (
            _kaldi_segment(rest) if "segments" in files else (key, None, None)
        )
        if not (entry := tables["wav.scp"].get(recording)):
            raise UserError(f"wav.scp has no recording {recording}")
        path = find_audio(_kaldi_file(key, entry[1]), scp)
        audio = path if channel is None else Recording(path, channel=channel)
        _, speaker = tables["utt2spk"].get(key, (key, recording))
        yield Utterance(key, audio, speaker.lower(), text, span=times)

    lines = numbered_lines(files.get("segments", files["wav.scp"]))
    if "segments" not in files:  # Its unreadable lines have been named.
        lines = (line for line in lines if not isinstance(line, Problem))
    yield from each(lines, utterance)
    yield from (
        Problem(f"{files['text']}: {key} has no audio") for key, _ in tables["text"].values()
    )


def _kaldi_segment(fields: str) -> tuple[str, tuple[float, float | None], int | None]:
    """Returns the recording, the span, and the channel, which counts from 0 or from A."""
    try:
        recording, first, last, *rest = fields.split()
        start, end = seconds(first), seconds(last)
        (name,) = rest or ["-1"]
        channel = "ab".index(name.lower()) if name.isalpha() else int(name)
    except ValueError:
        raise UserError("expected 'utterance recording start end', and perhaps a channel") from None
    return recording, span(start, None if end == -1 else end), None if channel < 0 else channel


def _kaldi_file(key: str, entry: str) -> str:
    if entry.endswith("|") or entry.startswith("|") or entry == "-":
        raise UserError(f"{key}: its audio comes from a command, which is never run")
    if re.search(r"\.ark:\d+$", entry, re.IGNORECASE):
        raise UserError(f"{key}: its audio lies in a Kaldi archive, which cannot be read")
    return entry.strip('"')


@dataclass(frozen=True)
class _NemoLine:
    audio_filepath: str
    text: str | None = None
    normalized_text: str | None = None
    offset: float | None = None
    duration: float | None = None
    speaker: str | int | None = None
    speaker_id: str | int | None = None
    label: str | int | None = None  # The speaker, in manifests for speaker recognition.
    lang: str | None = None
    language: str | None = None
    split: str | None = None
    shard_id: int | None = None


def read_nemo(source: Path) -> Items:
    """Reads a NeMo manifest, of files or of a tarred data set."""
    return read_each(source, find_manifests(source, "nemo"), _nemo_manifest)


def _nemo_manifest(manifest: Path) -> Items:
    find_member = archive_finder()

    def utterance(line: _NemoLine) -> Utterance:
        name = line.audio_filepath.strip().replace("\\", "/")
        audio: Path | Recording
        if line.shard_id is None:
            audio = find_audio(line.audio_filepath, manifest)
        else:  # Further segments of one member are listed as `<name>-sub1.wav` and so on.
            archive = find_audio(f"audio_{line.shard_id}.tar", manifest)
            audio = find_member(archive, re.sub(r"-sub\d+$", "", Path(name).stem))
        start, times = line.offset or 0.0, None
        if length := line.duration if line.duration != -1 else None:
            times = span(start, start + length)
        elif start:
            times = span(start, None)
        speakers = (speaker_name(x) for x in (line.speaker, line.speaker_id, line.label))
        return Utterance(
            id=f"{name}@{line.offset}" if line.offset else name,
            audio=audio,
            speaker=next((x for x in speakers if x not in ("", "infer")), ""),
            text=line.normalized_text or line.text or "",
            split=named_split(line.split),
            language=language_tag(line.lang or line.language),
            span=times,
        )

    return json_lines(manifest, _NemoLine, utterance)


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


def read_lhotse(source: Path) -> Items:
    """Reads lhotse's cuts or Shar folders, or else supervisions beside their recordings.

    Each supervision is an utterance, and so is a cut that has none.
    """
    manifests = [source]
    if source.is_dir():
        found = list(list_files(source, *_LHOTSE_ENDINGS))
        manifests = _named(found, "cuts") or _named(found, "supervisions")

    def read(path: Path) -> Items:
        return _read_supervisions(path) if _named([path], "supervisions") else _read_cuts(path)

    return read_each(source, manifests, read)


def _named(paths: list[Path], kind: str) -> list[Path]:
    return [path for path in paths if kind in path.name.lower()]


def _read_supervisions(path: Path) -> Items:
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
        return _supervision_utterance(
            entry, _recording_audio(recording, entry.channel, path), recording.id, 0.0
        )

    yield from json_lines(path, _Supervision, utterance)


def _read_cuts(path: Path) -> Items:
    find_member = archive_finder()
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
                audio, offset = find_member(shar, Path(cut.id).name), 0.0
            else:
                audio, offset = _recording_audio(recording, entry.channel, path), cut.start
            yield _supervision_utterance(entry, audio, recording.id, offset)

        return each(((f"{path}: {x.id}", x) for x in cut.supervisions or [whole]), utterance)

    return each(json_records(path), utterances)


def _recording_audio(recording: _Recording, channel: int | list[int], manifest: Path) -> Recording:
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


def _supervision_utterance(
    entry: _Supervision, audio: Recording, recording: str, offset: float
) -> Utterance:
    texts = (entry.custom or {}).get("texts")  # LibriHeavy's: the book's text comes first.
    text = entry.text or (str(texts[0]) if isinstance(texts, list) and texts else "")
    start = round(offset + entry.start, 6)
    return Utterance(
        id=entry.id,
        audio=audio,
        speaker=speaker_name(entry.speaker) or recording.lower(),
        text=text,
        words=_supervision_words(entry, text, offset),
        language=language_tag(entry.language),
        span=span(start, start + entry.duration),
    )


def _supervision_words(entry: _Supervision, text: str, offset: float) -> tuple[Word, ...] | None:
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
