"""GigaSpeech: one very large JSON file that cuts long recordings into segments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unistream_jax import schema
from unistream_jax.corpus.readers.audio_index import find_audio
from unistream_jax.corpus.readers.given_times import span
from unistream_jax.corpus.readers.json_stream import json_items
from unistream_jax.corpus.readers.manifests import find_manifests, read_each
from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.text_files import each
from unistream_jax.data.utterance import Problem, Utterance

_MARKS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_TAG = re.compile(rf"\s*<({'|'.join(_MARKS)}|SIL|NOISE|MUSIC|OTHER)>", re.IGNORECASE)
_HELD_OUT = {"DEV": "validation", "TEST": "test"}


@dataclass(frozen=True)
class _Audio:
    aid: str
    path: str
    segments: list[Any]


@dataclass(frozen=True)
class _Segment:
    sid: str
    begin_time: float
    end_time: float
    text_tn: str
    subsets: list[str]


@with_splits
def read_gigaspeech(source: Path, subset: str = "XL") -> Items:
    """It names no speakers, so each recording counts as one."""
    manifests = find_manifests(source, "gigaspeech")
    return read_each(source, manifests, lambda manifest: _utterances(manifest, subset))


def _utterances(manifest: Path, subset: str) -> Items:
    def recording(fields: Any) -> Iterator[Utterance | Problem]:
        audio = schema.parse(_Audio, fields, "", ignore_unknown=True)
        path = find_audio(audio.path, manifest)

        def utterance(fields: Any) -> Iterator[Utterance]:
            segment = schema.parse(_Segment, fields, "", ignore_unknown=True)
            subsets = {name.strip("{} ").upper() for name in segment.subsets}
            split = next((_HELD_OUT[name] for name in _HELD_OUT if name in subsets), None)
            if split or subset.upper() in subsets:
                text = _TAG.sub(lambda tag: _MARKS.get(tag[1].upper(), ""), segment.text_tn).strip()
                words = None if any(map(str.isalnum, text)) else ()
                times = span(segment.begin_time, segment.end_time)
                yield Utterance(
                    segment.sid, path, audio.aid.lower(), text, words, split, "en", times
                )

        numbered = enumerate(audio.segments, start=1)
        return each(((f"{manifest}: {audio.aid}, segment {n}", s) for n, s in numbered), utterance)

    return each(json_items(manifest, "audios.item"), recording)
