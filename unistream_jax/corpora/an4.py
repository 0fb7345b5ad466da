"""CMU's AN4: `etc/an4_{train,test}.transcription` and audio named by utterance below `wav/`."""

import re
from collections.abc import Iterator
from pathlib import Path

from unistream_jax.corpora.audio_index import audio_by_stem, list_files
from unistream_jax.corpora.text_files import numbered_lines
from unistream_jax.corpora.utterance import Problem, Utterance

_SPLITS = {"an4_train.transcription": None, "an4_test.transcription": "test"}
_LINE = re.compile(r"(?P<text>.*)\((?P<name>\w+-(?P<speaker>\w+)-\w+)\)")


def read_an4(root: Path) -> Iterator[Utterance | Problem]:
    files = list_files(root)
    audio = audio_by_stem(files)
    for transcript in (path for path in files if path.name.lower() in _SPLITS):
        split = _SPLITS[transcript.name.lower()]
        for item in numbered_lines(transcript):
            if isinstance(item, Problem):
                yield item
                continue
            origin, line = item
            if not (match := _LINE.fullmatch(line)):
                yield Problem(f"{origin}: expected 'WORDS (utterance-speaker-b)'")
            elif (name := match["name"].lower()) not in audio:
                yield Problem(f"{origin}: no audio file is named {name}")
            else:
                text = re.sub(r"</?s>", " ", match["text"], flags=re.IGNORECASE)
                yield Utterance(name, audio[name], match["speaker"].lower(), text, split=split)
