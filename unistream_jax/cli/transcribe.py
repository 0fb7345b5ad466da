"""`unistream transcribe`"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import FlagCreatePairsOff, Positional

from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.streaming.asr_session import AsrSession, HeardWord


@dataclass(frozen=True)
class Transcribe:
    """Print what is said in each audio file, a line per file."""

    files: Positional[tuple[Path, ...]]
    """Audio files. A dash reads 16-bit little-endian mono PCM from standard input."""
    model: str
    """A model folder."""
    json: FlagCreatePairsOff[bool] = False
    """Print JSON lines with word times."""
    rate: int = 16_000
    """The sample rate of standard input."""

    def run(self) -> int:
        if not self.files:
            raise UserError("name an audio file, or - for standard input")
        from unistream_jax.streaming.loading import load_as
        from unistream_jax.streaming.model import StreamingModel

        model, failed = load_as(self.model, StreamingModel), False
        for path in self.files:
            session = model.listen()
            try:
                self._print(path, self._words(session, path))
            except UserError as error:
                failed = True
                # Line n of the output stays file n's.
                if len(self.files) > 1:
                    print(json.dumps({"file": str(path), "error": str(error)}) if self.json else "")
                print(f"error: {error}", file=sys.stderr)
        return int(failed)

    def _words(self, session: AsrSession, path: Path) -> Iterator[HeardWord]:
        from unistream_jax.audio.files import stream_audio, stream_pcm
        from unistream_jax.audio.timebase import SAMPLE_RATE

        if str(path) == "-":
            for samples in stream_pcm(sys.stdin.buffer):
                yield from session.feed(samples, self.rate)
        else:
            for samples in stream_audio(path):
                yield from session.feed(samples, SAMPLE_RATE)
        yield from session.close()

    def _print(self, path: Path, words: Iterator[HeardWord]) -> None:
        if self.json:
            timed = [asdict(word) for word in words]
            text = " ".join(word["text"] for word in timed)
            print(json.dumps({"file": str(path), "text": text, "words": timed}), flush=True)
            return
        for index, word in enumerate(words):
            print(" " * bool(index) + word.text, end="", flush=True)
        print(flush=True)
