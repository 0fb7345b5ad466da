"""Streaming ASR: the jitted step, the pool that batches it, and a session."""

import functools
import itertools
import math
from collections import deque
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree
from numpy.typing import ArrayLike

from unistream_jax.audio.loudness import AutomaticGain
from unistream_jax.audio.resample import Resampler
from unistream_jax.audio.timebase import (
    FRAME_RATE,
    FRAME_SAMPLES,
    SAMPLE_RATE,
    Samples,
    frame_count,
)
from unistream_jax.errors import UserError
from unistream_jax.layers.attention import KVCache
from unistream_jax.layers.causal_conv import apply_streaming, empty_state
from unistream_jax.layers.quantization import times_rows
from unistream_jax.layers.transformer import empty_cache
from unistream_jax.serving.arguments import has_channels_first, samples_and_rate
from unistream_jax.serving.pool import Pool, RecognizedWord, Session
from unistream_jax.serving.slots import where_active, with_cache_row, with_slot
from unistream_jax.speech.tokenizer import SpeechTokenizer
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.layouts import AsrLayout, Interleaved, Kind
from unistream_jax.unistream.model import UniStream

_BLOCK_MARKERS = 3  # One before the block, and one at each of its ends.


class AsrState(NamedTuple):
    cache: KVCache
    encoder: PyTree


class AudioBlock(NamedTuple):
    """`samples` fill the positions whose kind is SPEECH; `counts` positions are in use."""

    samples: Float[Any, "slots samples"]
    tokens: Int[Any, "slots width"]
    kinds: Int[Any, "slots width"]
    counts: Int[Any, " slots"]
    terminators: Int[Any, " slots"]

    @classmethod
    def empty(cls, slots: int, frames: int) -> "AudioBlock":
        """A slot with a count of 0 is idle, and its state stays as it is."""
        tokens, kinds = np.zeros((2, slots, frames + _BLOCK_MARKERS), np.int32)
        samples = np.zeros((slots, frames * FRAME_SAMPLES), np.float32)
        return cls(samples, tokens, kinds, *np.zeros((2, slots), np.int32))


class Written(NamedTuple):
    tokens: Int[Array, "slots limit"]
    log_probs: Float[Array, "slots limit"]
    counts: Int[Array, " slots"]
    finished: Bool[Array, " slots"]  # False where the token limit cut the block off.


@dataclass(frozen=True)
class AsrStep:
    """Equal steps share their compiled code."""

    model: UniStream
    tokenizer: SpeechTokenizer
    layout: AsrLayout
    text_tokens: int

    @property
    def cache_size(self) -> int:
        return 1 + self.layout.window + self.layout.frames_due(0) + _BLOCK_MARKERS

    @property
    def first_cache_size(self) -> int:
        first_step = self.layout.frames_due(0) + _BLOCK_MARKERS + self.layout.max_block_tokens
        return min(self.cache_size, first_step + 1)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def start(self, params: PyTree, slots: int, size: int) -> AsrState:
        prefix = jnp.ones(slots, jnp.int32)
        cache = empty_cache(self.model.config.backbone, prefix, size, self.model.dtype)
        frame = jnp.zeros((slots, FRAME_SAMPLES))
        encoder = empty_state(self.tokenizer, "encode", params["speech_tokenizer"], frame)
        return AsrState(cache, encoder)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def __call__(
        self, params: PyTree, state: AsrState, block: AudioBlock
    ) -> tuple[AsrState, Written]:
        latents, encoder = apply_streaming(
            self.tokenizer, "encode", params["speech_tokenizer"], state.encoder, block.samples
        )
        frame = jnp.maximum(jnp.cumsum(block.kinds == Kind.SPEECH, axis=1) - 1, 0)
        acoustic, semantic = (jnp.take_along_axis(x, frame[..., None], axis=1) for x in latents)
        model = self.model.with_params(params["unistream"])
        inputs = model.embed(block.tokens, block.kinds, acoustic, semantic)
        hidden, cache = model.prefill(inputs, block.counts, state.cache, self.layout.window)
        cache, written = self._write(params, hidden, cache, block)
        return AsrState(cache, where_active(block.counts > 0, encoder, state.encoder)), written

    def _write(
        self,
        params: PyTree,
        hidden: Float[Array, "slots width"],
        cache: KVCache,
        block: AudioBlock,
    ) -> tuple[KVCache, Written]:
        """Greedy decoding. The terminator is left for the next block to read."""
        limit, config = self.layout.max_block_tokens, self.model.config
        terminators = block.terminators
        ids = jnp.arange(config.vocabulary)
        is_text = (ids < self.text_tokens) & ~jnp.isin(
            ids, jnp.array(astuple(config.special_tokens))
        )
        allowed = is_text | (ids == terminators[:, None])

        def choose(written: Written, hidden: Array, index: Array | int) -> Written:
            logits = times_rows(hidden, **params["text_head"])
            log_probs = jnp.where(allowed, jax.nn.log_softmax(logits), -jnp.inf)
            token = jnp.argmax(log_probs, axis=-1)
            return written._replace(
                tokens=written.tokens.at[:, index].set(token, mode="drop"),
                log_probs=written.log_probs.at[:, index].set(log_probs.max(-1), mode="drop"),
                finished=written.finished | (token == terminators),
            )

        def advance(carry: tuple[Array, KVCache, Written]) -> tuple[Array, KVCache, Written]:
            index, cache, written = carry
            model = self.model.with_params(params["unistream"])
            active = (~written.finished).astype(jnp.int32)
            inputs = model.embed_tokens(written.tokens[:, index, None])
            hidden, cache = model.prefill(inputs, active, cache, self.layout.window)
            written = written._replace(counts=written.counts + active)
            return index + 1, cache, choose(written, hidden, index + 1)

        table = jnp.zeros((len(hidden), limit), jnp.int32)
        empty = Written(table, table.astype(jnp.float32), table[:, 0], block.counts == 0)
        _, cache, written = jax.lax.while_loop(
            lambda carry: (carry[0] < limit) & ~carry[2].finished.all(),
            advance,
            (jnp.int32(0), cache, choose(empty, hidden, 0)),
        )
        return cache, written


_TYPICAL_WORD_SECONDS = 0.4


class AsrPool(Pool["AsrSession"]):
    def __init__(self, step: AsrStep, params: PyTree, text: TextTokenizer, slots: int) -> None:
        super().__init__(slots)
        self.model, self.text, self._params = step, text, params
        self._state = step.start(params, self.slots, step.cache_size)

    def listen(self) -> "AsrSession":
        return AsrSession(self)

    def _advance(self, sessions: list["AsrSession"]) -> None:
        under_way = {session.slot: session for session in sessions if session.steps}
        for session in (session for session in sessions if not session.steps):
            # A first block is longer than the others, so it runs alone and then moves in.
            own = self.model.start(self._params, 1, self.model.first_cache_size)
            own, written = self.model(self._params, own, self._block({0: session}, 1, 0))
            slot = np.int32(session.slot)
            cache = with_cache_row(self._state.cache, own.cache, slot)
            self._state = self._state._replace(cache=cache)
            self._state = AsrState(cache, with_slot(self._state.encoder, own.encoder, slot))
            self._deliver(written, functools.partial(_share_out, {0: session}))
        if under_way:
            block = self._block(under_way, self.slots, 1)
            self._state, written = self.model(self._params, self._state, block)
            self._deliver(written, functools.partial(_share_out, under_way))

    def _block(self, sessions: dict[int, "AsrSession"], slots: int, step: int) -> AudioBlock:
        block = AudioBlock.empty(slots, self.model.layout.frames_due(step))
        for slot, session in sessions.items():
            session.fill(block, slot)
        return block


def _share_out(sessions: dict[int, "AsrSession"], written: Written) -> None:
    for slot, session in sessions.items():
        session.receive(Written(*(part[slot] for part in written)))


class AsrSession(Session[RecognizedWord]):
    """The words depend neither on how the audio is cut into chunks, nor on other sessions."""

    def __init__(self, pool: AsrPool) -> None:
        self._layout, self._text = pool.model.layout, pool.text
        self._markers = pool.model.model.config.special_tokens
        self._resampler: Resampler | None = None
        self._rows: int | None = None  # Of audio that comes as `[channels, time]`.
        self._gain, self._queue, self._queued = AutomaticGain(), deque[Samples](), 0
        self._block: Samples | None = None  # Kept until its step has succeeded.
        self._unread: list[int] = []
        self.steps = self._samples_read = 0
        self._last_end = 0.0
        super().__init__(pool)

    def feed(self, samples: ArrayLike, rate: int | None = None) -> list[RecognizedWord]:
        """Takes `[time]` or `[time, channels]` audio, and returns the words that it completes.

        After an interrupt, they come out of the next call.
        """
        self.put(samples, rate)
        self._catch_up()
        return self.take()

    def close(self) -> list[RecognizedWord]:
        """Ends the audio, and returns the remaining words."""
        self.end()
        self._catch_up()
        return self.take()

    def put(self, samples: ArrayLike, rate: int | None = None) -> None:
        with self._pool.lock():
            self._require_open()
            array, rate = samples_and_rate(samples, rate)
            # A short chunk could be either way round, so it follows those before it.
            rows = len(array) if has_channels_first(array) else self._rows
            array = array.T if array.ndim == 2 and len(array) == rows else array
            resampler = self._resampler or Resampler(rate)
            if rate != resampler.rate:
                raise UserError(f"the sample rate changed from {resampler.rate} to {rate} Hz")
            self._enqueue(resampler(array))
            self._resampler, self._rows, self.fed = resampler, rows, self.fed + len(array)

    def _end(self) -> None:
        if self._resampler:
            self._enqueue(self._resampler(np.zeros(0, np.float32), last=True))
        self._ended, self.finished = True, not self._queued

    def _enqueue(self, samples: Samples) -> None:
        self._queue.append(samples)
        self._queued += len(samples)

    @property
    def ready(self) -> bool:
        due = self._layout.frames_due(self.steps) * FRAME_SAMPLES
        return not self.finished and (self._ended or self._queued - self._samples_read >= due)

    def fill(self, block: AudioBlock, slot: int) -> None:
        """Writes its next step's input into the batch."""
        if self._block is None:
            self._block = self._gain(self._dequeue(block.samples.shape[1]))
        place = self._markers, self.steps, frame_count(len(self._block))
        sequence = self._layout.add_audio(Interleaved().add(self._unread), *place)
        block.samples[slot, : len(self._block)], block.counts[slot] = self._block, len(sequence)
        block.tokens[slot, : len(sequence)] = sequence.tokens
        block.kinds[slot, : len(sequence)] = sequence.kinds
        block.terminators[slot] = self._layout.terminator(*place)

    def _dequeue(self, count: int) -> Samples:
        pieces = [np.zeros(0, np.float32)]
        while self._queue and count:
            pieces.append(self._queue[0][:count])
            if len(rest := self._queue.popleft()[count:]):
                self._queue.appendleft(rest)
            count -= len(pieces[-1])
        return np.concatenate(pieces)

    def receive(self, written: Written) -> None:
        assert self._block is not None
        place = self.steps, frame_count(len(self._block))
        self._unread = [self._layout.terminator(self._markers, *place)]
        self._samples_read += len(self._block)
        self._block, self.steps = None, self.steps + 1
        last = self._layout.is_last(*place)
        self._add_words(written, last)
        self.finished |= last

    def _add_words(self, written: Written, last: bool) -> None:
        layout, now = self._layout, self._samples_read / SAMPLE_RATE
        if not written.finished:
            limit = layout.max_block_tokens
            self._note_cut_off(
                f"the model kept writing at {now:.1f} s; cut off after {limit} tokens"
            )
        tokens = written.tokens[: written.counts].tolist()
        starts = [i for i, token in enumerate(tokens) if i == 0 or self._text.starts_word(token)]
        texts = [
            (text, math.exp(written.log_probs[first:stop].sum()))
            for first, stop in itertools.pairwise([*starts, len(tokens)])
            for text in self._text.decode_words(tokens[first:stop])
        ]
        earliest = (self.steps - 1) * layout.frames / FRAME_RATE
        latest = now if last else self.steps * layout.frames / FRAME_RATE
        earliest = max(min(earliest, latest), self._last_end)
        for index, (text, confidence) in enumerate(texts):
            end = earliest + (latest - earliest) * (index + 0.5) / len(texts)
            start = max(self._last_end, end - _TYPICAL_WORD_SECONDS)
            values = (round(x, 3) for x in (start, end, now, confidence))
            self._output.append(RecognizedWord(text, *values))
            self._last_end = end
