"""A stream of audio in, timed words out."""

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
from unistream_jax.streaming.asr_step import BLOCK_MARKERS, AsrStep, AudioBlock, Written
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


class AsrSession:
    """The words do not depend on how the audio is cut into chunks."""

    def __init__(self, step: AsrStep, params: PyTree, text: TextTokenizer) -> None:
        self._step, self._params, self._text = step, params, text
        self._state = step.start(params, 1)
        self._resampler: Resampler | None = None
        self._pending: Samples = np.zeros(0, np.float32)
        self._unread = Interleaved()
        self._steps = self._samples_read = 0
        self._last_end = 0.0
        self._closed = False
        self.cut_offs = 0

    def feed(self, samples: ArrayLike, rate: int) -> list[HeardWord]:
        """Takes `[time]` or `[time, channels]` audio, and returns the words that it completes."""
        if self._closed:
            raise UserError("this session is closed; start another with listen()")
        mono = to_mono(samples)
        self._resampler = self._resampler or Resampler(rate)
        if rate != self._resampler.rate:
            raise UserError(f"the sample rate changed from {self._resampler.rate} to {rate} Hz")
        self._pending = np.concatenate([self._pending, self._resampler(mono)])
        words: list[HeardWord] = []
        while len(self._pending) >= self._frames_due * FRAME_SAMPLES:
            words += self._read_block()
        return words

    def close(self) -> list[HeardWord]:
        """Ends the audio, and returns the remaining words."""
        if self._resampler and not self._closed:
            tail = self._resampler(np.zeros(0, np.float32), last=True)
            self._pending = np.concatenate([self._pending, tail])
        self._closed |= not (self._samples_read or len(self._pending))
        words: list[HeardWord] = []
        while not self._closed:
            words += self._read_block()
        return words

    @property
    def _frames_due(self) -> int:
        return self._step.layout.frames_due(self._steps)

    def _read_block(self) -> list[HeardWord]:
        layout, markers = self._step.layout, self._step.model.config.markers
        samples = np.zeros((1, self._frames_due * FRAME_SAMPLES), np.float32)
        taken, self._pending = self._pending[: samples.size], self._pending[samples.size :]
        samples[0, : len(taken)] = taken
        frames = frame_count(len(taken))
        sequence = layout.add_audio(self._unread, markers, self._steps, frames)
        tokens, kinds = np.zeros((2, 1, self._frames_due + BLOCK_MARKERS), np.int32)
        tokens[0, : len(sequence)], kinds[0, : len(sequence)] = sequence.tokens, sequence.kinds
        terminator = layout.terminator(markers, self._steps, frames)
        counts, terminators = np.array([[len(sequence)], [terminator]], np.int32)
        block = AudioBlock(samples, tokens, kinds, counts, terminators)
        self._state, written = self._step(self._params, self._state, block)

        self._unread = Interleaved().add([terminator])
        self._closed = layout.is_last(self._steps, frames)
        self._samples_read += len(taken)
        self._steps += 1
        return self._words(jax.device_get(written))

    def _words(self, written: Written) -> list[HeardWord]:
        layout, now = self._step.layout, self._samples_read / SAMPLE_RATE
        if not written.finished[0]:
            self.cut_offs += 1
            if self.cut_offs == 1:
                limit = layout.max_block_tokens
                message = f"the model kept writing at {now:.1f} s; cut off after {limit} tokens"
                warnings.warn(message, CutOffWarning, stacklevel=4)
        tokens = written.tokens[0, : written.counts[0]].tolist()
        starts = [i for i, token in enumerate(tokens) if i == 0 or self._text.starts_word(token)]
        texts = [
            (text, math.exp(written.log_probs[0, first:stop].sum()))
            for first, stop in itertools.pairwise([*starts, len(tokens)])
            for text in self._text.decode_words(tokens[first:stop])
        ]
        earliest = (self._steps - 1) * layout.frames / FRAME_RATE
        latest = now if self._closed else self._steps * layout.frames / FRAME_RATE
        earliest = max(min(earliest, latest), self._last_end)
        words = []
        for index, (text, confidence) in enumerate(texts):
            end = earliest + (latest - earliest) * (index + 0.5) / len(texts)
            start = max(self._last_end, end - _TYPICAL_WORD_SECONDS)
            words.append(HeardWord(text, *(round(x, 3) for x in (start, end, now, confidence))))
            self._last_end = end
        return words
