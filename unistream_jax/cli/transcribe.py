"""The command `unistream transcribe`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import FlagCreatePairsOff, Positional

from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.audio.timebase import Samples
    from unistream_jax.serving.asr import BaseAsrSession
    from unistream_jax.serving.pool import RecognizedWord


@dataclass(frozen=True)
class Transcribe:
    """Transcribe audio files (ASR), and print a line for each."""

    files: Positional[tuple[Path, ...]]
    """Audio or video files. A dash reads 16-bit little-endian mono PCM from standard input."""
    model: str
    """A model folder."""
    json: FlagCreatePairsOff[bool] = False
    """Print JSON lines with word timestamps in seconds."""
    rate: int | None = None
    """Standard input's sample rate in Hz: by default 16000, or 24000 for audio from `--out -`."""
    precision: str = "auto"
    """The weights' type: float32, bfloat16, int8, or auto for bfloat16 on an accelerator."""
    slots: int | None = None
    """The batch size, in files; by default up to 16."""

    def run(self) -> int:
        if not self.files:
            raise UserError("name an audio file, or - for standard input")
        from unistream_jax.serving.model import AsrModel
        from unistream_jax.serving.pool import slots_for

        model, failed = AsrModel.load(self.model, self.precision), False
        if len(self.files) == 1:
            self._print(self.files[0], self._live(model.listen(), self.files[0]))
            return 0
        slots = slots_for(len(self.files)) if self.slots is None else self.slots
        results = model.transcribe_all(map(self._blocks, self.files), slots)
        for path, result in zip(self.files, results, strict=True):
            if result.error is None:
                self._print(path, result.output)
                continue
            failed = True  # Line n of the output stays file n's.
            print(json.dumps({"file": str(path), "error": str(result.error)}) if self.json else "")
            print(f"error: {result.error}", file=sys.stderr)
        return int(failed)

    def _blocks(self, path: Path) -> Iterator[Samples]:
        from unistream_jax.audio.files import stream_audio
        from unistream_jax.audio.pcm import stream_pcm

        return stream_pcm(sys.stdin.buffer, self.rate) if str(path) == "-" else stream_audio(path)

    def _live(self, session: BaseAsrSession, path: Path) -> Iterator[RecognizedWord]:
        from unistream_jax.audio.timebase import SAMPLE_RATE

        for samples in self._blocks(path):
            yield from session.feed(samples, SAMPLE_RATE)
        yield from session.close()

    def _print(self, path: Path, words: Iterable[RecognizedWord]) -> None:
        if self.json:
            timed = [asdict(word) for word in words]
            text = " ".join(word["text"] for word in timed)
            print(json.dumps({"file": str(path), "text": text, "words": timed}), flush=True)
            return
        for index, word in enumerate(words):
            print(" " * bool(index) + word.text, end="", flush=True)
        print(flush=True)
