"""Reads and writes audio files, and raw 16-bit mono PCM in pipes."""

import contextlib
import io
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import BinaryIO

import numpy as np
import soundfile

from unistream_jax.audio.recording import Recording
from unistream_jax.audio.resample import Resampler
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.audio.truncation import mp3_frame_bytes
from unistream_jax.errors import UserError
from unistream_jax.faults import is_transient
from unistream_jax.folders import new_file

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".spx", ".aiff", ".aif", ".aifc", ".sph"),
    *(".m4a", ".m4b", ".aac", ".amr", ".awb", ".wma", ".ac3", ".mp2", ".caf", ".au", ".w64"),
    *(".rf64", ".wv", ".ape", ".mka", ".weba", ".3gp", ".3ga", ".3g2"),
    *(".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".ogv"),
    *(".mts", ".m2ts"),
)


def _open(audio: Recording) -> BinaryIO:
    if audio.content is not None:
        return io.BytesIO(audio.content)
    if not audio.path.exists():
        raise UserError("no such file")
    if audio.path.is_dir():
        raise UserError("is a folder, not an audio file")
    if audio.path.is_file() and audio.path.stat().st_size == 0:
        raise UserError("the file is empty")
    if not audio.member:
        return audio.path.open("rb")
    with audio.path.open("rb") as archive:
        archive.seek(audio.member[1])
        return io.BytesIO(archive.read(audio.member[2]))


def stream_audio(audio: Path | Recording, max_seconds: float = math.inf) -> Iterator[Samples]:
    """Yields an audio or video file as blocks of 24 kHz mono, in constant memory."""
    from unistream_jax.audio.decoder import decode  # Late: training and TTS need no FFmpeg.

    audio = audio if isinstance(audio, Recording) else Recording(audio)
    suffix = PurePath(audio.member[0] if audio.member else audio.path.name).suffix
    kept = slice(None) if audio.channel is None else audio.channel
    try:
        with _open(audio) as file:
            blocks = decode(file, suffix if suffix.isascii() else "", max_seconds)
            for rate, run in itertools.groupby(blocks, lambda block: block[1]):
                resampler = Resampler(rate)
                for samples, _ in run:
                    if (audio.channel or 0) >= samples.shape[1]:
                        raise UserError(f"has no channel {audio.channel}")
                    yield resampler(samples[:, kept])
                yield resampler(np.zeros(0, np.float32), last=True)
    except (UserError, OSError) as error:
        if is_transient(error):  # The file is sound, and must not be skipped for an outage.
            raise
        raise UserError(f"{audio}: {getattr(error, 'strerror', None) or error}") from None


def read_audio(audio: Path | Recording, max_seconds: float = math.inf) -> Samples:
    """Returns a whole file as 24 kHz mono."""
    return np.concatenate(list(stream_audio(audio, max_seconds)))


def pcm_bytes(samples: Samples) -> bytes:
    """Returns the samples as 16-bit little-endian PCM."""
    return (samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes()


@contextlib.contextmanager
def audio_writer(path: Path) -> Iterator[soundfile.SoundFile]:
    """Writes 24 kHz mono piece by piece. A file already at `path` stays until all went well."""
    named = path.suffix.lower() in (".wav", ".flac", ".mp3", ".ogg")
    is_stream = path.is_fifo() or path.is_char_device()  # Such as /dev/stdout, which gets WAV.
    if not (named or is_stream) or path.is_dir():
        raise UserError(f"{path}: the output must be a .wav, .flac, .mp3 or .ogg file")
    kind = path.suffix[1:] if named else "WAV"
    with new_file(path) as raw, soundfile.SoundFile(raw, "w", SAMPLE_RATE, 1, format=kind) as file:
        yield file


def write_audio(path: Path, samples: Samples) -> None:
    """Writes 24 kHz mono samples as a .wav, .flac, .mp3 or .ogg file."""
    with audio_writer(path) as file:
        file.write(samples)


class _UnsyncedFile(soundfile.SoundFile):
    def flush(self) -> None:
        """Closing calls this, and would wait for the disk."""


def encode_flac(samples: Samples) -> bytes:
    """Returns 16-bit FLAC. Audio that exceeds full scale is turned down, not clipped."""
    scale = np.float32(32767 / max(1.0, samples.max(), -samples.min()))
    with tempfile.TemporaryFile() as file:  # A `BytesIO` would need the interpreter's lock.
        options = {"format": "FLAC", "closefd": False}
        with _UnsyncedFile(file.fileno(), "w", SAMPLE_RATE, 1, **options) as flac:
            flac.write(np.rint(samples * scale).astype(np.int16))
        file.seek(0)
        return file.read()


def decode_flac(data: bytes) -> Samples:
    """Inverts `encode_flac`."""
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def encode_mp3(samples: Samples) -> bytes:
    """Returns an MP3 file of at least 0.1 s."""
    buffer = io.BytesIO()
    padded = np.pad(np.clip(samples, -1, 1), (0, max(0, SAMPLE_RATE // 10 - len(samples))))
    soundfile.write(buffer, padded, SAMPLE_RATE, format="MP3")
    return buffer.getvalue()


UNTAGGED_RATE = 16_000
_TAG = np.unpackbits(np.frombuffer(b"US24000\n", np.uint8))
_FILE_STARTS = (
    *(b"RIFF", b"RF64", b"riff", b"FORM", b"caff", b".snd", b"NIST", b"fLaC", b"OggS", b"ID3"),
    *(b"#!AM", b"FLV\x01", b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75"),
)


def pcm_stream(pieces: Iterable[Samples]) -> Iterator[bytes]:
    """Yields the bytes of each 24 kHz piece, as soon as it arrives.

    Raw samples do not say their rate, and a header would be a click to every other reader. So the
    lowest bits of the first 64 samples spell a tag, which means 24 kHz.
    """
    tag = _TAG
    for piece in pieces:
        values = np.frombuffer(pcm_bytes(piece), "<i2").copy()
        bits, tag = np.split(tag, [len(values)])
        values[: len(bits)] = values[: len(bits)] & ~1 | bits
        yield values.tobytes()


def stream_pcm(stream: BinaryIO, rate: int | None = None) -> Iterator[Samples]:
    """Yields raw samples at 24 kHz, as soon as they arrive. Without a `rate`, the tag decides."""
    arrivals, pending = iter(lambda: os.read(stream.fileno(), 1 << 16), b""), b""
    while len(pending) < max(2 * len(_TAG), mp3_frame_bytes(pending) + 2) and (
        data := next(arrivals, b"")
    ):
        pending += data
    if not pending:
        raise UserError("standard input: is empty")
    if _is_file(pending):
        raise UserError("standard input: takes raw PCM; pass an audio file by its name")
    if rate is None:
        bits = np.frombuffer(pending[: 2 * len(_TAG) : 2], np.uint8) & 1
        rate = SAMPLE_RATE if np.array_equal(bits, _TAG) else UNTAGGED_RATE
    resampler, data = Resampler(rate), pending
    while data:
        whole = len(pending) // 2
        yield resampler(np.frombuffer(pending, "<i2", whole))
        pending = pending[2 * whole :] + (data := next(arrivals, b""))
    yield resampler(np.zeros(0, np.float32), last=True)


def _is_file(start: bytes) -> bool:
    frame = mp3_frame_bytes(start)
    is_bare_mp3 = frame > 0 and start[frame : frame + 2] == start[:2] != start[2:4]
    return is_bare_mp3 or start.startswith(_FILE_STARTS) or start[4:8] == b"ftyp"
