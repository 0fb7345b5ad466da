"""A stream of text in, audio out."""

import copy
import warnings
from collections import deque
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float, PyTree

from unistream_jax.audio.timebase import FRAME_RATE, FRAME_SAMPLES, Samples, frame_count
from unistream_jax.data.markers import Lexicon
from unistream_jax.data.rows import ACOUSTIC_DIM
from unistream_jax.data.sequence import Interleaved, Kind
from unistream_jax.data.tts_layouts import Block, PendingWords
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.models.unistream.config import Sampling
from unistream_jax.streaming.tts_step import READ_WIDTH, Reading, TtsStep
from unistream_jax.text.spoken_form import SpokenText
from unistream_jax.text.tokenizer import TextTokenizer

_BRANCH_HAS_TEXT = (True, True, False)
_VOICE_CHUNK_FRAMES = 15


class TtsSession:
    """The audio does not depend on how the text is cut into pieces.

    `feed` and `close` take their text at once, and make audio as their result is iterated.
    What one result leaves unmade comes out of the next.
    """

    def __init__(
        self,
        step: TtsStep,
        params: PyTree,
        text: TextTokenizer,
        voice: Samples | None,
        sampling: Sampling,
        seed: int,
        language: str | None = None,
    ) -> None:
        self._step, self._params, self._text = step, params, text
        self._layout, self._markers = step.layout, step.model.config.markers
        self._lexicon = Lexicon(self._markers, text)
        self._solver_steps = sampling.steps
        self._guidance = jax.device_put(
            (np.array(sampling.branch_weights, np.float32), np.float32(sampling.temperature))
        )
        self._splitter = SpokenText(language)
        self._words: PendingWords = deque()
        self._block: Block | None = None
        self._frames_left = self._frames_spoken = self._tokens_fed = 0
        self._closed = self._read_last_block = self._finished = False
        self.cut_offs = 0

        latents = self._encode_voice(voice)
        branches = [*zip((len(latents), 0, 0), _BRANCH_HAS_TEXT, strict=True)][: step.branches]
        self._unread = [self._layout.prefix(self._lexicon, *branch) for branch in branches]
        prefix = np.array([[sequence.prefix for sequence in self._unread]], np.int32)
        longest = len(self._layout.prefix(self._lexicon, self._layout.voice_frames))
        self._state = step.start(params, prefix, np.array([seed % 2**32], np.uint32), longest)
        self._read(latents)

    def feed(self, text: str) -> Iterator[Samples]:
        """Takes any piece of text, even part of a word. Yields 24 kHz audio, a frame at a time."""
        if self._closed:
            raise UserError("this session is closed; start another with speak()")
        splitter = copy.copy(self._splitter)  # A refused piece leaves the session as it was.
        self._accept(splitter.feed(text))
        self._splitter = splitter
        return self._audio()

    def close(self) -> Iterator[Samples]:
        """Ends the text, and yields the remaining audio."""
        splitter = copy.copy(self._splitter)
        self._accept(splitter.close())
        self._splitter = splitter
        self._closed = True
        return self._audio()

    @property
    def seconds_spoken(self) -> float:
        return self._frames_spoken / FRAME_RATE

    def _accept(self, words: list[str]) -> None:
        spoken = self._text.spoken_words(words)
        self._text.check_vocabulary(spoken)
        encoded = [self._text.encode_word(word) for word in spoken]
        total, limit = self._tokens_fed + sum(map(len, encoded)), self._layout.max_text_tokens
        if total > limit:
            raise UserError(f"this model speaks at most {limit} tokens at once; split the text")
        self._words.extend(encoded)
        self._tokens_fed = total

    def _audio(self) -> Iterator[Samples]:
        while self._block or self._open_block():
            yield self._speak_frame()
        if self._closed and self._frames_spoken and not self._finished:
            self._finished = True
            if self._step.tokenizer.delay:
                yield np.array(self._step.remainder(self._params, self._state))[0]

    def _encode_voice(self, voice: Samples | None) -> Float[np.ndarray, "frames acoustic"]:
        if voice is None:
            return np.zeros((0, ACOUSTIC_DIM), np.float32)
        longest, frames = self._layout.voice_frames, frame_count(len(voice))
        size = min(longest, _VOICE_CHUNK_FRAMES)
        chunks = np.zeros((-(-longest // size), 1, size * FRAME_SAMPLES), np.float32)
        chunks.flat[: len(voice)] = voice
        latents = self._step.encode_voice(self._params, chunks, -(-frames // size))
        return np.asarray(latents).reshape(-1, ACOUSTIC_DIM)[:frames]

    def _read(self, voice: Float[np.ndarray, "frames acoustic"] | None = None) -> None:
        """Gives each branch what it has not read yet."""
        lengths = np.array([[len(sequence) for sequence in self._unread]], np.int32)
        width = -(-lengths.max() // READ_WIDTH) * READ_WIDTH
        tokens, kinds = np.zeros((2, 1, len(self._unread), width), np.int32)
        for branch, sequence in enumerate(self._unread):
            tokens[0, branch, : len(sequence)] = sequence.tokens
            kinds[0, branch, : len(sequence)] = sequence.kinds
        acoustic = np.zeros((*tokens.shape, ACOUSTIC_DIM), np.float32)
        if voice is not None:
            acoustic[kinds == Kind.VOICE] = voice
        for start in range(0, width, READ_WIDTH):
            part = np.s_[:, :, start : start + READ_WIDTH]
            counts = np.clip(lengths - start, 0, READ_WIDTH)
            reading = Reading(tokens[part], kinds[part], acoustic[part], counts)
            self._state = self._step.read(self._params, self._state, reading)
        self._unread = [Interleaved() for _ in self._unread]

    def _open_block(self) -> bool:
        if self._tokens_fed and not self._read_last_block:
            self._block = self._layout.take_block(self._lexicon, self._words, self._closed)
        if self._block is None:
            return False
        for sequence, with_text in zip(self._unread, _BRANCH_HAS_TEXT, strict=False):
            self._layout.open_block(sequence, self._markers, self._block, with_text)
        self._read()
        limit = self._layout.frame_limit(self._tokens_fed, self._frames_spoken)
        self._frames_left = self._block.frames or limit
        self._read_last_block = self._block.last
        return True

    def _speak_frame(self) -> Samples:
        assert self._block is not None
        self._state, frame = self._step.frame(
            self._params, self._state, self._solver_steps, *self._guidance
        )
        (audio,), ((go_on, end),) = np.array(frame.audio), np.asarray(frame.stop_logits)
        self._frames_spoken += 1
        self._frames_left -= 1
        model_decides = self._block.frames is None
        ended = model_decides and end > go_on
        if ended or not self._frames_left:
            self._block = None
            for sequence in self._unread:
                sequence.add([self._markers.speech_end])
            if model_decides and not ended:
                self._report_cut_off()
        return audio[self._step.tokenizer.delay :] if self._frames_spoken == 1 else audio

    def _report_cut_off(self) -> None:
        self.cut_offs += 1
        if self.cut_offs == 1:
            message = f"the model did not stop speaking; cut off at {self.seconds_spoken:.1f} s"
            warnings.warn(message, CutOffWarning, stacklevel=4)
