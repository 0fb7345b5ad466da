"""Streams of audio in, timed words out."""

import itertools
import math
import warnings
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from unistream_jax.audio.resample import Resampler, to_mono
from unistream_jax.audio.timebase import (
    FRAME_RATE,
    FRAME_SAMPLES,
    SAMPLE_RATE,
    Samples,
    frame_count,
)
from unistream_jax.data.sequence import Interleaved
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.streaming.asr_step import AsrStep, AudioBlock, ListenState, Written
from unistream_jax.streaming.pool import Pool, Session
from unistream_jax.streaming.slots import with_cache_row, with_slot
from unistream_jax.text.tokenizer import TextTokenizer

_TYPICAL_WORD_SECONDS = 0.4


@dataclass(frozen=True)
class HeardWord:
    """Times are seconds into the stream.

    The model places a word's end only within a block of frames, so `start` and `end` are
    estimates. `emitted` is exact: how much audio the model had read when it wrote the word.
    """

    text: str
    start: float
    end: float
    emitted: float
    confidence: float


class Listeners(Pool["AsrSession"]):
    def __init__(self, step: AsrStep, params: PyTree, text: TextTokenizer, slots: int) -> None:
        super().__init__(slots)
        self.model, self.text, self._params = step, text, params
        self._state = step.start(params, slots, step.cache_size)

    def listen(self) -> "AsrSession":
        return AsrSession(self)

    def _advance(self, sessions: list["AsrSession"]) -> None:
        under_way = [session for session in sessions if session.steps]
        for session in (session for session in sessions if not session.steps):
            # A first block is longer than the others, so it runs alone and then moves in.
            own = self.model.start(self._params, 1, self.model.first_cache_size)
            own, slot = self._run(own, {0: session}, 1, 0), np.int32(session.slot)
            self._state = ListenState(
                with_cache_row(self._state.cache, own.cache, slot),
                with_slot(self._state.encoder, own.encoder, slot),
            )
        if under_way:
            self._state = self._run(self._state, {s.slot: s for s in under_way}, self.slots, 1)

    def _run(
        self, state: ListenState, sessions: dict[int, "AsrSession"], slots: int, step: int
    ) -> ListenState:
        block = AudioBlock.empty(slots, self.model.layout.frames_due(step))
        for slot, session in sessions.items():
            session.fill(block, slot)
        state, written = self.model(self._params, state, block)
        written = jax.device_get(written)
        for slot, session in sessions.items():
            session.receive(Written(*(part[slot] for part in written)))
        return state


class AsrSession(Session[HeardWord]):
    """The words depend neither on how the audio is cut into chunks, nor on other sessions."""

    def __init__(self, pool: Listeners) -> None:
        self._layout, self._text = pool.model.layout, pool.text
        self._markers = pool.model.model.config.markers
        self._resampler: Resampler | None = None
        self._pending: Samples = np.zeros(0, np.float32)
        self._unread = Interleaved()
        self.steps = self._samples_read = 0
        self._last_end = 0.0
        super().__init__(pool)

    def feed(self, samples: ArrayLike, rate: int) -> list[HeardWord]:
        """Takes `[time]` or `[time, channels]` audio, and returns the words that it completes."""
        self.put(samples, rate)
        return list(self._run())

    def close(self) -> list[HeardWord]:
        """Ends the audio, and returns the remaining words."""
        self.end()
        return list(self._run())

    def put(self, samples: ArrayLike, rate: int) -> None:
        self._require_open()
        mono = to_mono(samples)
        self._resampler = self._resampler or Resampler(rate)
        if rate != self._resampler.rate:
            raise UserError(f"the sample rate changed from {self._resampler.rate} to {rate} Hz")
        self._pending = np.concatenate([self._pending, self._resampler(mono)])

    def end(self) -> None:
        if self._resampler and not self._ended:
            tail = self._resampler(np.zeros(0, np.float32), last=True)
            self._pending = np.concatenate([self._pending, tail])
        self._ended = True
        self.finished |= not (self._samples_read or len(self._pending))

    @property
    def ready(self) -> bool:
        due = self._layout.frames_due(self.steps) * FRAME_SAMPLES
        return not self.finished and (self._ended or len(self._pending) >= due)

    def fill(self, block: AudioBlock, slot: int) -> None:
        """Writes its next step's input into the batch."""
        taken, self._pending = np.split(self._pending, [block.samples.shape[1]])
        frames, place = frame_count(len(taken)), (self._markers, self.steps)
        sequence = self._layout.add_audio(self._unread, *place, frames)
        block.samples[slot, : len(taken)], block.counts[slot] = taken, len(sequence)
        block.tokens[slot, : len(sequence)] = sequence.tokens
        block.kinds[slot, : len(sequence)] = sequence.kinds
        block.terminators[slot] = terminator = self._layout.terminator(*place, frames)
        self._unread = Interleaved().add([terminator])
        self.finished = self._layout.is_last(self.steps, frames)
        self._samples_read += len(taken)
        self.steps += 1

    def receive(self, written: Written) -> None:
        layout, now = self._layout, self._samples_read / SAMPLE_RATE
        if not written.finished:
            self.cut_offs += 1
            if self.cut_offs == 1:
                limit = layout.max_block_tokens
                message = f"the model kept writing at {now:.1f} s; cut off after {limit} tokens"
                warnings.warn(message, CutOffWarning, stacklevel=7)
        tokens = written.tokens[: written.counts].tolist()
        starts = [i for i, token in enumerate(tokens) if i == 0 or self._text.starts_word(token)]
        texts = [
            (text, math.exp(written.log_probs[first:stop].sum()))
            for first, stop in itertools.pairwise([*starts, len(tokens)])
            for text in self._text.decode_words(tokens[first:stop])
        ]
        earliest = (self.steps - 1) * layout.frames / FRAME_RATE
        latest = now if self.finished else self.steps * layout.frames / FRAME_RATE
        earliest = max(min(earliest, latest), self._last_end)
        for index, (text, confidence) in enumerate(texts):
            end = earliest + (latest - earliest) * (index + 0.5) / len(texts)
            start = max(self._last_end, end - _TYPICAL_WORD_SECONDS)
            values = (round(x, 3) for x in (start, end, now, confidence))
            self._output.append(HeardWord(text, *values))
            self._last_end = end
