"""The command `unistream speak`."""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from unistream_jax.cli.output import refuse_overwriting, write_pieces
from unistream_jax.cli.sampling import SamplingOptions
from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.audio.timebase import Samples


@dataclass(frozen=True)
class Speak(SamplingOptions):
    """Synthesize speech from text (TTS), starting before the text has ended."""

    model: str
    """A model folder."""
    out: Path
    """A .wav, .flac, .mp3 or .ogg file. A dash writes 16-bit 24 kHz PCM to standard output."""
    voice: Path | None = None
    """A recording of the voice to imitate; for FlashTTS, also a speaker vector as .npy."""
    text: str | None = None
    """The text to synthesize. Without it, standard input is read as it arrives."""
    seed: int = 0
    """The seed of the sampling noise."""
    precision: str = "auto"
    """The weights' type: float32, bfloat16, int8, or auto for bfloat16 on an accelerator."""
    language: str | None = None
    """A tag such as en or zh. It decides how numbers are read, and FlashTTS's accent."""

    def run(self) -> None:
        refuse_overwriting(self.out, self.voice, self.model)
        write_pieces(self.out, self._audio)

    def _audio(self) -> Iterator["Samples"]:
        from unistream_jax.serving.tts import TtsModel

        model = TtsModel.load(self.model, self.precision)
        options = {"language": self.language, "seed": self.seed, "sampling": self.sampling(model)}
        session = model.speak(self.voice, **options)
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
