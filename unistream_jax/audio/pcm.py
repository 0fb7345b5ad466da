"""Raw 16-bit little-endian mono samples, as they pass through pipes.

Raw samples do not say their rate, and a header would be a click to every other reader. So the
lowest bits of the first 64 samples that are written spell a tag, which means 24 kHz.
"""

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from unistream_jax.audio.files import pcm_bytes
from unistream_jax.audio.resample import Resampler
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.audio.truncation import mp3_frame_bytes
from unistream_jax.errors import UserError

UNTAGGED_RATE = 16_000
_TAG = np.unpackbits(np.frombuffer(b"US24000\n", np.uint8))
_FILE_STARTS = (
    *(b"RIFF", b"RF64", b"riff", b"FORM", b"caff", b".snd", b"NIST", b"fLaC", b"OggS", b"ID3"),
    *(b"#!AM", b"FLV\x01", b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75"),
)


def pcm_stream(pieces: Iterable[Samples]) -> Iterator[bytes]:
    """Yields the bytes of each 24 kHz piece, as soon as it arrives."""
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
