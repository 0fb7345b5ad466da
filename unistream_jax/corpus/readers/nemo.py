"""A NeMo manifest, of files or of a tarred data set."""

import re
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.recording import Recording
from unistream_jax.corpus.readers.audio_index import Archives, find_audio
from unistream_jax.corpus.readers.given_times import span
from unistream_jax.corpus.readers.json_stream import json_lines
from unistream_jax.corpus.readers.manifests import find_manifests, read_each
from unistream_jax.corpus.readers.split_names import Items, named_split, with_splits
from unistream_jax.data.utterance import Utterance, language_tag, speaker_name


@dataclass(frozen=True)
class _Line:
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


@with_splits
def read_nemo(source: Path) -> Items:
    return read_each(source, find_manifests(source, "nemo"), _utterances)


def _utterances(manifest: Path) -> Items:
    archives = Archives()

    def utterance(line: _Line) -> Utterance:
        name = line.audio_filepath.strip().replace("\\", "/")
        audio: Path | Recording
        if line.shard_id is None:
            audio = find_audio(line.audio_filepath, manifest)
        else:  # Further segments of one member are listed as `<name>-sub1.wav` and so on.
            archive = find_audio(f"audio_{line.shard_id}.tar", manifest)
            audio = archives.find(archive, re.sub(r"-sub\d+$", "", Path(name).stem))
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

    return json_lines(manifest, _Line, utterance)
