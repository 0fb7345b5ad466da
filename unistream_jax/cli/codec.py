"""The commands `unistream encode`, `unistream decode` and `unistream convert`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from unistream_jax.cli.output import refuse_overwriting, write_pieces
from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.serving.model import CodecModel


@dataclass(frozen=True, kw_only=True)
class _CodecCommand:
    model: str
    """A CycleCodec model folder."""

    def codec(self) -> "CodecModel":
        from unistream_jax.serving.model import CodecModel

        return CodecModel.load(self.model)


@dataclass(frozen=True, kw_only=True)
class Encode(_CodecCommand):
    """Turn audio into a code file: 600 bits a second, and a speaker vector."""

    source: Positional[Path]
    """An audio or video file."""
    out: Path
    """A code file, such as a.codes. A dash writes it to standard output."""

    def run(self) -> None:
        from unistream_jax.audio.files import AUDIO_SUFFIXES

        refuse_overwriting(self.out, self.source, self.model)
        if self.out.suffix.lower() in AUDIO_SUFFIXES:
            raise UserError(f"{self.out}: a code file is no audio; name it *.codes")
        encoded = self.codec().encode(self.source)
        if str(self.out) == "-":
            sys.stdout.buffer.write(encoded.to_bytes())
            sys.stdout.buffer.flush()
        else:
            encoded.save(self.out)


@dataclass(frozen=True, kw_only=True)
class Decode(_CodecCommand):
    """Turn a code file into audio."""

    source: Positional[Path]
    """A code file, as `unistream encode` writes it."""
    out: Path
    """A .wav, .flac, .mp3 or .ogg file. A dash writes 16-bit 24 kHz PCM to standard output."""
    voice: Path | None = None
    """A recording of another voice to decode in."""

    def run(self) -> None:
        from unistream_jax.weights.code_file import Encoded

        refuse_overwriting(self.out, self.source, self.voice, self.model)
        encoded, codec = Encoded.open(self.source), self.codec()
        if self.voice:
            encoded = encoded.with_speaker(codec.speaker(self.voice))
        write_pieces(self.out, lambda: codec.decode_pieces(encoded))


@dataclass(frozen=True, kw_only=True)
class Convert(_CodecCommand):
    """Convert a recording to another speaker's voice."""

    source: Positional[Path]
    """The recording whose words and timing are kept."""
    voice: Path
    """A recording of the voice to imitate."""
    out: Path
    """A .wav, .flac, .mp3 or .ogg file. A dash writes 16-bit 24 kHz PCM to standard output."""

    def run(self) -> None:
        refuse_overwriting(self.out, self.source, self.voice, self.model)
        codec = self.codec()
        write_pieces(self.out, lambda: codec.decode_pieces(codec.revoiced(self.source, self.voice)))
