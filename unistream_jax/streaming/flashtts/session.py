"""A stream of text in, audio out."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError
from unistream_jax.models.flashtts.token_to_mel import BLOCK_TOKENS
from unistream_jax.streaming.flashtts.mel_stream import MelStream
from unistream_jax.streaming.flashtts.token_stream import Drafting, TokenStream
from unistream_jax.streaming.mel_player import MelPlayer


@dataclass(frozen=True)
class Latency:
    """Seconds from the session's start to its first audio, and the three parts of that."""

    first_token: float  # Waiting for the first text token.
    language_model: float  # Making the first packet's speech tokens, and waiting for their text.
    decoder: float  # From tokens to audio.
    first_packet: float


class FlashSession:
    """The audio does not depend on how the text is cut into pieces.

    `feed` and `close` take their text at once, and make audio as their result is iterated.
    What one result leaves unmade comes out of the next.
    """

    def __init__(self, tokens: TokenStream, mel: MelStream, player: MelPlayer) -> None:
        self._tokens, self._mel, self._player = tokens, mel, player
        self._waiting: list[int] = []
        self._closed = self._finished = False
        self._samples, self._started, self._decoding = 0, time.perf_counter(), 0.0
        self._first_token: float | None = None
        self.latency: Latency | None = None

    def feed(self, text: str) -> Iterator[Samples]:
        """Takes any piece of text, even part of a word. Yields 24 kHz audio in packets."""
        if self._closed:
            raise UserError("this session is closed; start another with speak()")
        self._tokens.text.feed(text)
        self._note_text()
        return self._audio()

    def close(self) -> Iterator[Samples]:
        """Ends the text, and yields the remaining audio."""
        self._tokens.text.close()
        self._closed = True
        self._note_text()
        return self._audio()

    @property
    def seconds_spoken(self) -> float:
        return self._samples / SAMPLE_RATE

    @property
    def cut_offs(self) -> int:
        return self._tokens.cut_offs

    @property
    def drafting(self) -> Drafting:
        return self._tokens.drafting

    def _note_text(self) -> None:
        if self._first_token is None and self._tokens.text.segments:
            self._first_token = time.perf_counter() - self._started

    def _audio(self) -> Iterator[Samples]:
        while not self._finished and (block := self._next_block()) is not None:
            started = time.perf_counter()
            self._finished = not (block or self._mel.owes_frames)
            audio = (
                self._player.close() if self._finished else self._player.feed(self._mel.feed(block))
            )
            self._decoding += time.perf_counter() - started
            if len(audio):
                self._samples += len(audio)
                self.latency = self.latency or self._latency()
                yield np.clip(audio, -1, 1)

    def _next_block(self) -> list[int] | None:
        """None while the text is late."""
        while (missing := BLOCK_TOKENS - len(self._waiting)) > 0:
            if not (more := self._tokens.take(missing)):
                if not self._closed:
                    return None
                break
            self._waiting += more
        block, self._waiting = self._waiting[:BLOCK_TOKENS], self._waiting[BLOCK_TOKENS:]
        return block

    def _latency(self) -> Latency:
        total, first = time.perf_counter() - self._started, self._first_token or 0.0
        return Latency(first, total - first - self._decoding, self._decoding, total)
