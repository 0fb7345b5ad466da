"""Streaming TTS: cached voice prompts, the pool that batches the step, and a session."""

import hashlib
import itertools
import threading
from collections import OrderedDict, deque

import numpy as np
from jaxtyping import Float, PyTree

from unistream_jax.audio.timebase import FRAME_RATE, FRAME_SAMPLES, Samples, frame_count
from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import UserError
from unistream_jax.layers.attention import KVCache
from unistream_jax.serving.arguments import Voice, prompt_of, read_voice
from unistream_jax.serving.pool import Pool, with_cache_row, with_slot
from unistream_jax.serving.tts import BaseTtsSession, checked_options
from unistream_jax.speech.tokenizer import ACOUSTIC_DIM
from unistream_jax.text.incoming import IncomingText
from unistream_jax.text.words import split_words
from unistream_jax.unistream.layouts import (
    Block,
    Interleaved,
    PendingWords,
    TimeAlignedLayout,
    Vocabulary,
)
from unistream_jax.unistream.model import Sampling
from unistream_jax.unistream.tts_step import (
    MAX_FRAMES,
    PREFILL_WIDTH,
    Controls,
    PrefillBatch,
    TtsStep,
    prefill_batches,
)

_CACHED_VOICES = 64
_CHUNK_FRAMES, _PREFIX_WIDTH = 15, 40


class PromptCache:
    """The KV caches of the most recently used voice prompts."""

    def __init__(self, step: TtsStep, params: PyTree, vocab: Vocabulary) -> None:
        self._step, self._params, self.vocab = step, params, vocab
        self.longest = len(step.layout.prefix(vocab, step.layout.voice_frames))
        self._cached: OrderedDict[tuple[bytes, bool], KVCache] = OrderedDict()
        self._lock = threading.Lock()

    @compilation_cache()
    def get(self, voice: Voice | None, with_text: bool) -> KVCache:
        """Returns a guidance branch's prefilled prefix. A voice is identified by its samples."""
        recording = None if voice is None else read_voice(voice)
        key = hashlib.sha256(recording[0].data).digest() if recording else b"", with_text
        if (cache := self._cached.get(key)) is None:  # Outside the lock, so no other voice waits.
            frames = self._step.layout.voice_frames
            cache = self._cache(prompt_of(*recording, frames) if recording else None, with_text)
        with self._lock:
            self._cached[key] = cache
            self._cached.move_to_end(key)
            if len(self._cached) > _CACHED_VOICES + 2:
                self._cached.popitem(last=False)
        return cache

    def forget_voices(self) -> None:
        with self._lock:
            self._cached = OrderedDict((key, x) for key, x in self._cached.items() if not key[0])

    def _cache(self, prompt: Samples | None, with_text: bool) -> KVCache:
        latents = None if prompt is None else self._encode(prompt)
        frames = 0 if latents is None else len(latents)
        prefix = self._step.layout.prefix(self.vocab, frames, with_text)
        cache = self._step.empty_cache(np.array([len(prefix)], np.int32), self.longest + 1)
        for batch in prefill_batches([prefix], min(self.longest, _PREFIX_WIDTH), latents):
            cache = self._step.prefill_prefix(self._params, cache, batch)
        return cache

    def _encode(self, prompt: Samples) -> Float[np.ndarray, "frames acoustic"]:
        longest, frames = self._step.layout.voice_frames, frame_count(len(prompt))
        size = min(longest, _CHUNK_FRAMES)
        chunks = np.zeros((-(-longest // size), 1, size * FRAME_SAMPLES), np.float32)
        chunks.reshape(-1)[: len(prompt)] = prompt
        latents = self._step.encode_voice(self._params, chunks, -(-frames // size))
        return np.asarray(latents).reshape(-1, ACOUSTIC_DIM)[:frames]


_BRANCH_HAS_TEXT = (True, True, False)
_SHARED_FRAMES = 3  # A stream whose block has ended waits for the others for fewer than this.
_WORD_CHARACTERS = 24  # Two such words take about 3 s, and a block is cut off after 4.3 s.


class TtsPool(Pool["TtsSession"]):
    """Runs TTS sessions with continuous batching."""

    @compilation_cache()
    def __init__(
        self, step: TtsStep, params: PyTree, prompts: PromptCache, sampling: Sampling, slots: int
    ) -> None:
        super().__init__(slots)
        self.step_fn, self.vocab, self._params = step, prompts.vocab, params
        self._prompts, self._sampling = prompts, sampling
        self._state = step.start(params, self.slots, prompts.longest)
        self._prefills = deque[PrefillBatch]()

    def speak(
        self, voice: Voice | None = None, *, language: str | None = None, seed: int = 0
    ) -> "TtsSession":
        """Starts a TTS stream in a free slot. It takes the arguments of `TtsModel.speak`."""
        conditions = ((None if n else voice, _BRANCH_HAS_TEXT[n]) for n in self.step_fn.guidance)
        prefixes = [self._prompts.get(*branch) for branch in conditions]
        return TtsSession(self, prefixes, *checked_options(language, seed))

    def _join(self, session: "TtsSession") -> None:
        for row, prefix in enumerate(session.prefixes, start=session.slot * self.step_fn.branches):
            cache = with_cache_row(self._state.cache, prefix, np.int32(row))
            self._state = self._state._replace(cache=cache)
        decoder = with_slot(self._state.decoder, None, np.int32(session.slot))
        self._state, session.prefixes = self._state._replace(decoder=decoder), []

    def _advance(self, sessions: list["TtsSession"]) -> None:
        self._finish_prefill()  # What a failed step left, before its slots change hands.
        for session in (session for session in sessions if session.prefixes):
            self._join(session)
        if active := [session for session in sessions if session.frames_left]:
            self._prefill(active)
            self._generate(active)
        if ending := [session for session in sessions if session.is_complete]:
            delay = self.step_fn.tokenizer.delay
            tails = np.array(self.step_fn.remainder(self._params, self._state)) if delay else None
            for session in ending:
                session.finish(None if tails is None else tails[session.slot])

    def _prefill(self, sessions: list["TtsSession"]) -> None:
        rows = [Interleaved()] * self.slots * self.step_fn.branches
        for session in sessions:
            for row, pending in enumerate(
                session.take_pending(), session.slot * self.step_fn.branches
            ):
                rows[row] = pending
        self._prefills.extend(prefill_batches(rows, PREFILL_WIDTH))
        self._finish_prefill()

    def _finish_prefill(self) -> None:
        while self._prefills:
            self._state = self.step_fn.prefill(self._params, self._state, self._prefills[0])
            self._prefills.popleft()

    def _generate(self, sessions: list["TtsSession"]) -> None:
        """Generates frames. A stream's first calls are short, so that its audio starts early."""
        controls = Controls.idle(self.slots, self._sampling, self.step_fn.guidance)
        most = MAX_FRAMES if self.slots == 1 else _SHARED_FRAMES
        frames = min(most, *(max(session.frames_spoken, 1) for session in sessions))
        for session in sessions:
            slot = session.slot
            controls.seeds[slot], controls.first[slot] = session.seed, session.frames_spoken
            controls.frames[slot] = min(frames, session.frames_left)
            controls.may_end[slot] = session.model_decides
        self._state, generated = self.step_fn.frames(
            self._params, self._state, self._sampling.steps, controls
        )

        def distribute(results: tuple[np.ndarray, ...]) -> None:
            for session in sessions:
                audio, count, ended = (part[session.slot] for part in results)
                session.receive(audio[:count], ended)

        self._deliver((generated.audio, generated.counts, generated.ended), distribute)


class TtsSession(BaseTtsSession):
    """A Uni-Stream TTS stream, whose audio comes a frame at a time."""

    def __init__(self, pool: TtsPool, prefixes: list[KVCache], language: str, seed: int) -> None:
        self.prefixes = prefixes  # Until its first step, which moves them into the batch.
        self._layout, self._vocab = pool.step_fn.layout, pool.vocab
        self._delay, self.seed = pool.step_fn.tokenizer.delay, seed % 2**32
        self._text = IncomingText(self._vocab.text, language)
        self._words: PendingWords = deque()
        self._block: Block | None = None
        self._with_text = [_BRANCH_HAS_TEXT[n] for n in pool.step_fn.guidance]
        self._pending = [Interleaved() for _ in self._with_text]
        self.frames_left = self.frames_spoken = self._tokens_fed = 0
        self._opened_last_block = False
        super().__init__(pool)

    def _put(self, text: str) -> None:
        try:
            self._text.feed(text, self._accept)
        finally:  # A refusal, too, may pass on words that were waiting.
            if not self.frames_left:
                self._open_block()

    def _end(self) -> None:
        self._text.feed("", self._accept, last=True)
        self._ended, self.finished = True, not self._tokens_fed
        if not self.frames_left:
            self._open_block()

    @property
    def seconds_spoken(self) -> float:
        return self.frames_spoken / FRAME_RATE

    @property
    def ready(self) -> bool:
        return not self.finished and (self.frames_left > 0 or self.is_complete)

    @property
    def is_complete(self) -> bool:
        return self._ended and not self.frames_left

    @property
    def model_decides(self) -> bool:
        return self._block is not None and self._block.frames is None

    def _accept(self, words: list[str]) -> None:
        if isinstance(self._layout, TimeAlignedLayout):  # It counts words, and a mark is none.
            words = [word for word in words if split_words(word)]
        spoken = self._vocab.text.spoken_words(words)
        encoded = [part for word in spoken for part in self._parts(word)]
        total, limit = self._tokens_fed + sum(map(len, encoded)), self._layout.max_text_tokens
        if total > limit:
            raise UserError(f"this model takes at most {limit} tokens at once; split the text")
        self._words.extend(encoded)
        self._tokens_fed = total

    def _parts(self, word: str) -> list[tuple[int, ...]]:
        """Splits a very long word into several, or its block would be cut off."""
        tokens = self._vocab.text.encode_word(word)
        count = max(min(-(-len(word) // _WORD_CHARACTERS), len(tokens)), 1)
        cuts = (index * len(tokens) // count for index in range(count + 1))
        return [tokens[start:stop] for start, stop in itertools.pairwise(cuts)]

    def _open_block(self) -> None:
        self._block = None
        if self._tokens_fed and not self._opened_last_block:
            self._block = self._layout.take_block(self._vocab, self._words, self._ended)
        if self._block is None:
            return
        for sequence, with_text in zip(self._pending, self._with_text, strict=True):
            self._layout.open_block(sequence, self._vocab.special_tokens, self._block, with_text)
        limit = self._layout.frame_limit(self._tokens_fed, self.frames_spoken)
        self.frames_left, self._opened_last_block = self._block.frames or limit, self._block.last

    def take_pending(self) -> list[Interleaved]:
        pending, self._pending = self._pending, [Interleaved() for _ in self._pending]
        return pending

    def receive(self, frames: np.ndarray, ended: bool) -> None:
        for audio in frames:
            self._output.append(audio[0 if self.frames_spoken else self._delay :].copy())
            self.frames_spoken += 1
        self.frames_left = 0 if ended else self.frames_left - len(frames)
        if self.frames_left:
            return
        cut_off = self.model_decides and not ended
        for sequence in self._pending:
            sequence.add([self._vocab.special_tokens.speech_end])
        self._open_block()
        if cut_off:
            seconds = self.seconds_spoken
            self._note_cut_off(f"the model did not stop speaking; cut off at {seconds:.1f} s")

    def finish(self, tail: Samples | None) -> None:
        self._output.extend([] if tail is None else [tail.copy()])
        self.finished = True
