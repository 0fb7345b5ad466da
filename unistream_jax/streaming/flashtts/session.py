"""A stream of text in, audio out."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.models.flashtts.token_to_mel import BLOCK_TOKENS
from unistream_jax.streaming.flashtts.mel_stream import MelStream
from unistream_jax.streaming.flashtts.token_stream import Drafting, TokenStream
from unistream_jax.streaming.mel_player import MelPlayer
from unistream_jax.streaming.pool import Pool
from unistream_jax.streaming.speaking import SpeechSession

Parts = tuple[TokenStream, MelStream, MelPlayer]


@dataclass(frozen=True)
class Latency:
    """Seconds from the session's start to its first audio, and the three parts of that."""

    first_token: float  # Waiting for the first text token.
    language_model: float  # Making the first packet's speech tokens, and waiting for their text.
    decoder: float  # From tokens to audio.
    first_packet: float


class FlashSpeakers(Pool["FlashSession"]):
    """Its streams take turns; they do not share a batch."""

    def __init__(self, parts: Callable[[Any, str | None, int], Parts], slots: int) -> None:
        super().__init__(slots)
        self._parts = parts

    def speak(
        self, voice: Any = None, *, language: str | None = None, seed: int = 0
    ) -> "FlashSession":
        """`voice` may also be a speaker vector, or its .npy file."""
        return FlashSession(self, *self._parts(voice, language, seed))

    def _advance(self, sessions: list["FlashSession"]) -> None:
        for session in sessions:
            session.advance()


class FlashSession(SpeechSession):
    def __init__(
        self, pool: FlashSpeakers, tokens: TokenStream, mel: MelStream, player: MelPlayer
    ) -> None:
        self._tokens, self._mel, self._player = tokens, mel, player
        self._waiting: list[int] = []
        self._text_is_late = True
        self._samples, self._started, self._decoding = 0, time.perf_counter(), 0.0
        self._first_token: float | None = None
        self.latency: Latency | None = None
        super().__init__(pool)

    def put(self, text: str) -> None:
        self._require_open()
        self._tokens.text.feed(text)
        self._note_text()

    def end(self) -> None:
        self._tokens.text.close()
        self._ended = True
        self._note_text()

    @property
    def ready(self) -> bool:
        return not (self.finished or self._text_is_late)

    @property
    def seconds_spoken(self) -> float:
        return self._samples / SAMPLE_RATE

    @property
    def drafting(self) -> Drafting:
        return self._tokens.drafting

    def _note_text(self) -> None:
        self._text_is_late = False
        if self._first_token is None and self._tokens.text.segments:
            self._first_token = time.perf_counter() - self._started

    def advance(self) -> None:
        """Makes a packet, if there is text enough."""
        block, started = self._next_block(), time.perf_counter()
        self._text_is_late, self.cut_offs = block is None, self._tokens.cut_offs
        if block is None:
            return
        self.finished = not (block or self._mel.owes_frames)
        audio = self._player.close() if self.finished else self._player.feed(self._mel.feed(block))
        self._decoding += time.perf_counter() - started
        if len(audio):
            self._samples += len(audio)
            self.latency = self.latency or self._latency()
            self._output.append(np.clip(audio, -1, 1))

    def _next_block(self) -> list[int] | None:
        """None while the text is late."""
        while (missing := BLOCK_TOKENS - len(self._waiting)) > 0:
            if not (more := self._tokens.take(missing)):
                if not self._ended:
                    return None
                break
            self._waiting += more
        block, self._waiting = self._waiting[:BLOCK_TOKENS], self._waiting[BLOCK_TOKENS:]
        return block

    def _latency(self) -> Latency:
        total, first = time.perf_counter() - self._started, self._first_token or 0.0
        return Latency(first, total - first - self._decoding, self._decoding, total)
