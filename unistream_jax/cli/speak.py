"""`unistream speak`"""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import unistream_jax
from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.audio.timebase import Samples


@dataclass(frozen=True)
class Speak:
    """Turn text into speech, starting before the text has ended."""

    model: str
    """A model folder."""
    out: Path
    """A .wav, .flac, .mp3 or .ogg file. A dash writes 16-bit 24 kHz PCM to standard output."""
    voice: Path | None = None
    """A recording of the voice to imitate."""
    text: str | None = None
    """Without it, standard input is read as it arrives."""
    seed: int = 0
    steps: int | None = None
    """Solver steps per frame. This and the next three default to the model's own."""
    text_guidance: float | None = None
    voice_guidance: float | None = None
    temperature: float | None = None

    def run(self) -> None:
        from unistream_jax.audio.files import audio_writer, pcm_bytes

        if self.voice and self.out.exists() and self.out.resolve() == self.voice.resolve():
            raise UserError(f"{self.out}: is the voice prompt; choose another output")
        if str(self.out) == "-":
            for chunk in self._audio():
                sys.stdout.buffer.write(pcm_bytes(chunk))
                sys.stdout.buffer.flush()
            return
        with audio_writer(self.out) as file:
            for chunk in self._audio():
                file.write(chunk)

    def _audio(self) -> Iterator["Samples"]:
        model = unistream_jax.load(self.model)
        names = "steps", "text_guidance", "voice_guidance", "temperature"
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        sampling = replace(model.config.sampling, **given)
        session = model.speak(self.voice, seed=self.seed, sampling=sampling)
        for piece in _standard_input() if self.text is None else [self.text]:
            yield from session.feed(piece)
        yield from session.close()
        if not session.seconds_spoken:
            raise UserError("the text has no words to speak")


def _standard_input() -> Iterable[str]:
    pieces = iter(lambda: os.read(sys.stdin.fileno(), 1 << 16), b"")
    try:
        yield from codecs.iterdecode(pieces, "utf-8-sig")
    except UnicodeDecodeError:
        raise UserError("standard input: not UTF-8 text") from None
