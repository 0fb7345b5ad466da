"""A stream of text in, speech tokens out."""

import warnings
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from unistream_jax.data.tracks import NO_TEXT
from unistream_jax.errors import CutOffWarning
from unistream_jax.streaming.flashtts.token_step import Progress, Text, TokenState, TokenStep
from unistream_jax.text.segments import Segmenter
from unistream_jax.text.tokenizer import TextTokenizer


@dataclass
class Drafting:
    """Counts over finished segments. A draft is checked when all before it were accepted."""

    tokens: int
    passes: int
    checked: Int[np.ndarray, " heads"]
    accepted: Int[np.ndarray, " heads"]

    def add(self, progress: Progress) -> None:
        self.tokens += int(progress.length)
        self.passes += int(progress.passes)
        self.checked += progress.checked
        self.accepted += progress.accepted


class TokenStream:
    """Each segment of the text is a sequence of its own, so memory stays bounded."""

    def __init__(
        self,
        step: TokenStep,
        params: PyTree,
        tokenizer: TextTokenizer,
        speaker: Float[np.ndarray, " speaker"],
        language: int,
        seed: int,
    ) -> None:
        self._step, self._params, self._speaker = step, params, speaker
        self._language, self._seed = np.int32(language), np.uint32(seed % 2**32)
        self._max_text_tokens = step.model.config.layout.max_text_tokens
        tag = step.model.config.layout.languages[language - 1] if language else ""
        self.text = Segmenter(tokenizer, self._max_text_tokens, tag)
        self.drafting = Drafting(0, 0, *np.zeros((2, step.heads), int))
        self.cut_offs = self._segments = 0
        self._running: tuple[TokenState, Progress] | None = None

    def take(self, wanted: int) -> list[int]:
        """About `wanted` new tokens; none if the model waits for text, or has spoken it all."""
        while self.text.segments:
            segment = self.text.segments[0]
            tokens = np.full(self._max_text_tokens + 1, NO_TEXT, np.int32)
            tokens[: len(segment.tokens)] = segment.tokens
            text = Text(
                tokens, np.int32(len(segment.tokens)), np.bool_(segment.ended), self._language
            )
            if self._running is None:
                state = self._step.start(self._params, self._speaker, self._seed, self._segments)
                self._running = state, _on_host(state.progress)
            state, before = self._running
            if not self._step.can_run(before, text):
                return []
            state = self._step.advance(self._params, state, text, before.length + np.int32(wanted))
            progress = _on_host(state.progress)
            self._running = state, progress
            if self._step.finished(progress, text):
                self._finish_segment(progress)
            if progress.length > before.length:
                return progress.tokens[before.length : progress.length].tolist()
        return []

    def _finish_segment(self, progress: Progress) -> None:
        self.text.segments.popleft()
        self.drafting.add(progress)
        self._running, self._segments = None, self._segments + 1
        self.cut_offs += not progress.stopped
        if self.cut_offs == 1 and not progress.stopped:
            warnings.warn("the model did not stop speaking; cut off", CutOffWarning, stacklevel=4)


def _on_host(progress: Progress) -> Progress:
    return jax.tree.map(np.array, progress)  # Copies, since the next step reuses these buffers.
