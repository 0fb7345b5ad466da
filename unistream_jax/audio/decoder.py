"""Decodes an open audio or video file with FFmpeg, and refuses one that is not whole."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import BinaryIO

import av
import numpy as np

from unistream_jax.audio.truncation import Framing, mp3_frame_bytes
from unistream_jax.errors import UserError

Block = tuple[np.ndarray, int]  # `[time, channels]` samples, and their rate.

# Playlists, concat scripts and references reach other files and hosts only through a protocol.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
# Those that state the length of the audio itself, and not that of the longest stream.
_STATES_DURATION = {"aiff", "ape", "au", "avi", "flac", "mov", "mp3", "nistsphere", "ogg", "wv"}
_BARE_FRAMES = {"mp3", "aac"}  # Formats in which tags and padding come out as packets.
_TAGS, _MAX_FRAME_BYTES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS"), 8192
_MISSING_SECONDS, _GAP_SECONDS = 0.1, 0.25  # Above a codec's delay, and a recorder's jitter.
_BLOCK_SAMPLES = 1 << 18


def decode(file: BinaryIO, suffix: str, max_seconds: float = math.inf) -> Iterator[Block]:
    """Yields blocks of samples. The content decides the format, and the suffix breaks a tie."""
    framing = Framing(file) if file.seekable() else None
    if framing and framing.truncated:
        raise _truncated()
    open_ended = framing is None or framing.open_ended
    options = _NO_PROTOCOLS | ({"ignore_length": "1"} if framing and framing.overruns else {})
    methods = ("read", "seek", "tell") if framing else ("read",)
    source = SimpleNamespace(name=f"audio{suffix}", **{x: getattr(file, x) for x in methods})
    # Probing every format costs a twentieth of decoding a short Opus file.
    known = "ogg" if framing and framing.signature == b"OggS" else None
    try:
        with av.open(source, "r", known, container_options=options) as container:
            seconds = 0.0
            for samples, rate in _blocks(_Track(container, open_ended).frames(max_seconds)):
                _check_limit(seconds := seconds + len(samples) / rate, max_seconds)
                yield samples, rate
    except av.FFmpegError as error:
        raise UserError(f"cannot be decoded as audio ({error.strerror})") from None
    if not seconds:
        raise UserError("the file holds no samples")


class _Track:
    """A file's main audio stream."""

    def __init__(self, container: av.container.InputContainer, open_ended: bool) -> None:
        if container.format.long_name.startswith("PCM "):
            raise UserError("raw samples have no header that gives their rate")
        if not isinstance(stream := container.streams.best("audio"), av.AudioStream):
            raise UserError("has no audio track")
        if stream.codec_context is None:
            raise UserError("cannot be decoded as audio (FFmpeg has no decoder for its codec)")
        self._container, self._stream, self._codec = container, stream, stream.codec_context
        self._format, self._tick = container.format.name.partition(",")[0], float(stream.time_base)
        is_alone = self._format == "asf" and len(container.streams) == 1
        stated = is_alone or self._format in _STATES_DURATION
        stated &= container.duration_estimation_method == "stream" and not open_ended
        self._seconds = (stream.duration or 0) * self._tick if stated else 0
        for other in container.streams.video:
            other.discard = av.stream.Discard.all
        if not self._codec.name.startswith("mp"):  # Some MP3 encoders write wrong checksums.
            self._codec.options = {"err_detect": "crccheck+explode"}

    def frames(self, max_seconds: float) -> Iterator[av.AudioFrame]:
        _check_limit(self._seconds - _MISSING_SECONDS, max_seconds)
        # FLAC numbers its frames, so any gap in it is a lost one.
        longest_gap = 0 if self._format == "flac" else _GAP_SECONDS / self._tick
        is_bare, end, last = self._format in _BARE_FRAMES, None, None
        decode_packet = self._codec.decode
        for packet in self._container.demux(self._stream):
            start, duration = packet.pts, packet.duration
            if start is not None and duration:
                if end is not None and start - end > longest_gap:
                    raise self._damaged(end, f"{(start - end) * self._tick:.2f} s are missing")
                end = start + duration
            if is_bare and packet.size > _MAX_FRAME_BYTES and not _is_tag(packet):
                raise self._damaged(end, "a stretch of it is no audio")
            try:
                yield from decode_packet(packet)
            except av.FFmpegError as error:
                if not (is_bare and (last is None or self._is_padding(packet))):
                    raise self._damaged(end, str(error.strerror)) from None
            last = packet if packet.size else last
        self._check_end(end, last)

    def _is_padding(self, packet: av.Packet) -> bool:
        """Whether it is a tag, or comes after the last frame."""
        ends_file = (packet.pos or 0) + packet.size == self._container.size
        return _is_tag(packet) or (ends_file and bytes(packet)[:1] != b"\xff")

    def _check_end(self, end: int | None, last: av.Packet | None) -> None:
        # These count a duration from zero, also in an excerpt whose timestamps start later.
        start = 0 if self._format in ("ogg", "asf") else self._stream.start_time or 0
        seconds = ((end or 0) - start) * self._tick
        if seconds < self._seconds - _MISSING_SECONDS:
            raise _truncated(
                f"it holds {seconds:.2f} s of the {self._seconds:.2f} s that it states"
            )
        if last is None:
            return
        # Formats that state no length show a cut only by a partial frame at their end.
        if self._format == "mp3" and last.size < mp3_frame_bytes(bytes(last)):
            raise _truncated()
        frame_bytes = (self._codec.bit_rate or 0) * (last.duration or 0) * self._tick / 8
        if self._format == "ac3" and last.size < frame_bytes - 2:
            raise _truncated()
        if self._format == "mpegts" and all((self._container.size or 0) % n for n in (188, 192)):
            raise _truncated()

    def _damaged(self, position: int | None, cause: str) -> UserError:
        seconds = max((position or 0) - (self._stream.start_time or 0), 0) * self._tick
        return UserError(f"is truncated or damaged at {seconds:.1f} s ({cause})")


def _is_tag(packet: av.Packet) -> bool:
    return bytes(packet).startswith(_TAGS)


def _truncated(cause: str = "its end is missing") -> UserError:
    return UserError(f"is truncated or damaged ({cause})")


def _check_limit(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds + 1e-9:
        raise UserError(f"longer than the limit of {max_seconds:g} s")


def _blocks(frames: Iterator[av.AudioFrame]) -> Iterator[Block]:
    """Joins frames, since a call of NumPy for each would cost more than decoding them."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # The queue would insist on timestamps that are exact to the sample.
        try:
            queue.write(frame)
        except ValueError:  # The rate or the channels change, as in files that were joined.
            yield from _emptied(queue)
            queue = av.AudioFifo()
            queue.write(frame)
        if queue.samples >= _BLOCK_SAMPLES:
            yield from _emptied(queue)
    yield from _emptied(queue)


def _emptied(queue: av.AudioFifo) -> Iterator[Block]:
    if frame := queue.read():
        array = frame.to_ndarray()
        array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
        if array.dtype == np.uint8:
            array = array / np.float32(128) - 1
        yield array, frame.sample_rate
