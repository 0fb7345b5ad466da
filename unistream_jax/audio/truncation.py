"""Compares a file's size with its own framing, since FFmpeg reads most truncated files silently.

Each check reads only headers. A file that was written to a pipe has no length to compare with.
"""

import os
import struct
import uuid
from collections.abc import Callable
from typing import BinaryIO

_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_MP3_KILOBITS = {  # By whether it is MPEG-1.
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_MAX_CHUNKS, _MAX_OGG_PAGE = 1000, 65_307
_SLACK_BYTES = 128  # Some writers count a header in a length that should leave it out.


class Framing:
    """What a seekable file says about its own length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        self.truncated = False
        self.open_ended = False  # Its header has a placeholder for its length.
        self.overruns = False  # A WAV file's samples go on past the length in its header.
        checks: dict[bytes, Callable[[], bool]] = {
            b"RIFF": self._riff,
            b"RF64": self._rf64,
            b"riff": self._wave64,
            b"FORM": self._aiff,
            b"caff": self._caf,
            b"OggS": self._ogg,
            b"\x1a\x45\xdf\xa3": self._matroska,
            b"\x30\x26\xb2\x75": self._asf,
            b"FLV\x01": self._flv,
        }
        self.signature = self._bytes(0, 4)
        if check := checks.get(self.signature):
            self.truncated = check()
        file.seek(0)

    def _bytes(self, start: int, count: int) -> bytes:
        self._file.seek(min(max(start, 0), self.size))
        return self._file.read(count)

    def _number(self, start: int, layout: str) -> int:
        count = struct.calcsize(layout)
        return struct.unpack(layout, self._bytes(start, count).ljust(count, b"\0"))[0]

    def _lacks(self, end: int) -> bool:
        return end > self.size + _SLACK_BYTES

    def _data_chunk(self, start: int, layout: str, alignment: int) -> tuple[int, int]:
        """Returns the chunk's start and length, which are 0 if there is none."""
        for _ in range(_MAX_CHUNKS):
            name, length = self._bytes(start, 4), self._number(start + 4, layout)
            start += 4 + struct.calcsize(layout)
            if name == b"data":
                return start, length
            start += length + length % alignment
        return 0, 0

    def _riff(self) -> bool:
        if self._bytes(8, 4) != b"WAVE":
            self.open_ended = _is_placeholder(length := self._number(4, "<I"))
            return not self.open_ended and self._lacks(8 + length)
        start, length = self._data_chunk(12, "<I", 2)
        # A writer that could not seek back, or crashed, leaves samples after the stated length.
        more = self.size > start + length + _SLACK_BYTES
        self.overruns = (
            bool(start)
            and (more or _is_placeholder(length))
            and not any(self._is_metadata(start + length + padding) for padding in {0, length % 2})
        )
        return not self.overruns and self._lacks(start + length)

    def _is_metadata(self, start: int) -> bool:
        """Whether a RIFF chunk or a tag starts here."""
        name = self._bytes(start, 4)
        fits = not self._lacks(start + 8 + self._number(start + 4, "<I"))
        is_chunk = fits and name.isascii() and name.strip(b" _").isalnum()
        return is_chunk or name.startswith((b"ID3", b"TAG", b"APET", b"LIST"))

    def _rf64(self) -> bool:
        return self._lacks(8 + self._number(20, "<q"))

    def _wave64(self) -> bool:
        length = self._number(16, "<q")
        return length < 1 << 60 and self._lacks(length)

    def _aiff(self) -> bool:
        """FFmpeg takes its duration from the header, so only a placeholder needs telling."""
        self.open_ended = _is_placeholder(self._number(4, ">I"))
        return False

    def _caf(self) -> bool:
        return self._lacks(sum(self._data_chunk(8, ">q", 1)))

    def _asf(self) -> bool:
        start = self._bytes(0, 1 << 16).find(_ASF_FILE_PROPERTIES)
        is_broadcast = self._number(start + 88, "<I") & 1
        return start > 0 and not is_broadcast and self._lacks(self._number(start + 40, "<Q"))

    def _flv(self) -> bool:
        """Each tag has its length at its start, and again after its end."""
        length = self._number(self.size - 4, ">I")
        return self._number(self.size - 4 - length, ">I") & 0xFFFFFF != length - 11

    def _ogg(self) -> bool:
        """Voice notes often lack the flag of a last page, so any whole page may end a file."""
        tail = self._bytes(self.size - 2 * _MAX_OGG_PAGE, 2 * _MAX_OGG_PAGE)
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < 27:
            return True
        length, is_last = 27 + page[26] + sum(page[27 : 27 + page[26]]), page[5] & 4
        return length > len(page) if is_last else length != len(page)

    def _matroska(self) -> bool:
        """Walks the elements, since a live recording states the lengths of its blocks only."""
        start, end = 0, self.size
        while start < end:
            head = self._bytes(start, 12).ljust(12, b"\0")
            name = head[: 9 - head[0].bit_length()]
            width = 9 - head[len(name)].bit_length()
            if len(name) > 4 or width > 8:
                return True
            unknown = (1 << 7 * width) - 1
            length = int.from_bytes(head[len(name) : len(name) + width]) & unknown
            start += len(name) + width
            if name == _MATROSKA_SEGMENT and length != unknown:
                end = start + length
            elif name not in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):
                start += length
        return start > self.size


def _is_placeholder(length: int) -> bool:
    """SoX, ALSA and GStreamer write about 2 GiB in place of a length, and FFmpeg 4 GiB."""
    return length == 0 or 0x7F000000 <= length <= 0x80001000 or length >= 0xFFFF0000


def mp3_frame_bytes(start: bytes) -> int:
    """Returns the length of the MP3 frame that starts with these bytes, or 0 if none does."""
    if len(start) < 3 or start[0] != 0xFF or start[1] & 0xE6 != 0xE2:
        return 0
    version = start[1] >> 3 & 3
    rate = (44_100, 48_000, 32_000, 0)[start[2] >> 2 & 3] // (4, 1, 2, 1)[version]
    kilobits = _MP3_KILOBITS[is_first := version == 3][start[2] >> 4]
    padding = start[2] >> 1 & 1
    return (72_000 << is_first) * kilobits // rate + padding if rate and kilobits else 0
