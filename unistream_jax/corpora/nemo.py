"""A NeMo manifest, of files or of a tarred data set."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.recording import Recording
from unistream_jax.corpora.audio_index import Archives, find_audio
from unistream_jax.corpora.given_times import span
from unistream_jax.corpora.text_files import json_lines
from unistream_jax.corpora.utterance import Problem, Utterance, language_tag


@dataclass(frozen=True)
class _Line:
    audio_filepath: str
    text: str = ""
    normalized_text: str | None = None
    offset: float | None = None
    duration: float | None = None
    speaker: str | int | None = None
    label: str | int | None = None  # The speaker, in manifests for speaker recognition.
    lang: str | None = None
    shard_id: int | None = None


def read_nemo(manifest: Path) -> Iterator[Utterance | Problem]:
    """Without a speaker, each file counts as one."""
    archives = Archives()

    def utterance(line: _Line) -> Utterance:
        name = line.audio_filepath.strip()
        audio: Path | Recording
        if line.shard_id is None:
            audio = find_audio(name, manifest)
        else:  # Further segments of one member are listed as `<name>-sub1.wav` and so on.
            archive = find_audio(f"audio_{line.shard_id}.tar", manifest)
            audio = archives.find(archive, re.sub(r"-sub\d+$", "", Path(name).stem))
        times = None
        if line.offset is not None:
            times = span(line.offset, line.offset + line.duration if line.duration else None)
        speaker = next(x for x in (line.speaker, line.label, name) if x not in (None, "", "infer"))
        return Utterance(
            id=f"{name}@{line.offset}" if line.offset else name,
            audio=audio,
            speaker=str(speaker).strip().lower(),
            text=line.normalized_text or line.text,
            language=language_tag(line.lang),
            span=times,
        )

    return json_lines(manifest, _Line, utterance)
