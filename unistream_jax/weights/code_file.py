"""A codec's result, and its file: a header, the speaker vector, packed codes and a checksum."""

import struct
import zlib
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float, UInt16

from unistream_jax.audio.mel import HOP
from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.errors import UserError
from unistream_jax.folders import write_whole
from unistream_jax.locations import locate

VERSION = 1
MAX_SECONDS = 100 * 3600
_MAGIC = b"USCODE"
# Magic, version, bits a code, speaker values, samples, level, codebook.
_HEADER = struct.Struct("<6sHHHQf8s")
_CHECKSUM = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class Encoded:
    """A recording as a codec encodes it.

    Attributes:
        codes: The content codes, 75 a second.
        speaker: The speaker vector.
        samples: The recording's length in samples at 24 kHz.
        level: Its RMS speech level, which decoding restores.
        bits: The bits that each code takes in a file.
        codebook: A digest of the codebook, which identifies the models that can decode it.
    """

    codes: UInt16[np.ndarray, " frames"]
    speaker: Float[np.ndarray, " speaker"]
    samples: int
    level: float
    bits: int
    codebook: bytes

    def with_speaker(self, speaker: Float[np.ndarray, " speaker"]) -> Self:
        """Returns a copy that decodes in this speaker's voice."""
        return replace(self, speaker=speaker)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a code file, whole or not at all."""
        write_whole(locate(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        """Returns the content of a code file."""
        fields = self.bits, len(self.speaker), self.samples, self.level, self.codebook
        digits = np.unpackbits(self.codes.astype(">u2").view(np.uint8)).reshape(-1, 16)
        content = (
            _HEADER.pack(_MAGIC, VERSION, *fields)
            + self.speaker.astype("<f4").tobytes()
            + np.packbits(digits[:, 16 - self.bits :]).tobytes()
        )
        return content + _CHECKSUM.pack(zlib.crc32(content))

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Reads a code file, and refuses one that is truncated or damaged."""
        if not Path(path).is_file():
            raise UserError(f"{path}: no such file")
        with Path(path).open("rb") as file:
            header = file.read(_HEADER.size)
            if not header or not _MAGIC.startswith(header[: len(_MAGIC)]):
                raise UserError(f"{path}: not a code file; `unistream encode` makes one")
            if len(header) < _HEADER.size:
                raise UserError(f"{path}: is truncated inside its header")
            _, version, bits, width, samples, level, codebook = _HEADER.unpack(header)
            if version != VERSION:
                raise UserError(f"{path}: format version {version}; this release reads {VERSION}")
            if not (1 <= bits <= 16 and 0 < samples <= MAX_SECONDS * SAMPLE_RATE):
                raise UserError(f"{path}: its header is damaged")
            frames = -(-samples // HOP)
            size = 4 * width + -(-frames * bits // 8) + _CHECKSUM.size
            body = file.read(size + 1)
        if len(body) < size:
            raise UserError(f"{path}: is truncated; {size - len(body)} byte(s) are missing")
        if body[size - _CHECKSUM.size :] != _CHECKSUM.pack(zlib.crc32(header + body[:-4])):
            raise UserError(f"{path}: is damaged; its checksum does not match")
        digits = np.unpackbits(np.frombuffer(body, np.uint8, offset=4 * width), count=frames * bits)
        whole = np.pad(digits.reshape(-1, bits), ((0, 0), (16 - bits, 0)))
        codes = np.packbits(whole).view(">u2").astype(np.uint16)
        return cls(codes, np.frombuffer(body, "<f4", width), samples, level, bits, codebook)
