"""CMU's AN4: `etc/an4_{train,test}.transcription` and audio named by utterance below `wav/`."""

import re
from pathlib import Path

from unistream_jax.corpus.readers.split_names import Items, with_splits
from unistream_jax.corpus.readers.transcripts import Entry, read_transcripts
from unistream_jax.errors import UserError

_TRAIN, _TEST = "an4_train.transcription", "an4_test.transcription"
_LINE = re.compile(r"(?P<text>.*)\((?P<name>\w+-(?P<speaker>\w+)-\w+)\)")


@with_splits
def read_an4(root: Path) -> Items:
    return read_transcripts(root, (_TRAIN, _TEST), _entry)


def _entry(line: str) -> Entry:
    if not (match := _LINE.fullmatch(line)):
        raise UserError("expected 'WORDS (utterance-speaker-b)'")
    text = re.sub(r"</?s>", " ", match["text"], flags=re.IGNORECASE)
    return Entry(match["name"], match["speaker"].lower(), text)
