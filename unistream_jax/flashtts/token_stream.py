"""Streams of text in, speech tokens out."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, PyTree

from unistream_jax.errors import CutOffWarning
from unistream_jax.flashtts.batches import NO_TEXT
from unistream_jax.flashtts.token_step import Progress, Text, TokenStep
from unistream_jax.serving.slots import in_slots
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
        tokenizer: TextTokenizer,
        speaker: Float[np.ndarray, " speaker"],
        language: int,
        seed: int,
    ) -> None:
        self._step, self._language, self._seed = step, np.int32(language), np.uint32(seed % 2**32)
        self._max_text_tokens = step.model.config.layout.max_text_tokens
        tag = step.model.config.layout.languages[language - 1] if language else ""
        self.speaker, self.text = speaker, Segmenter(tokenizer, self._max_text_tokens, tag)
        self.tokens: list[int] = []  # Made, and not yet taken.
        self.progress = step.no_progress()
        self.drafting = Drafting(0, 0, *np.zeros((2, step.heads), int))
        self.cut_offs = self._segments = 0

    def runnable_text(self) -> Text | None:
        """None if the model waits for text, or has spoken it all."""
        while self.text.segments:
            segment = self.text.segments[0]
            tokens = np.full(self._max_text_tokens + 1, NO_TEXT, np.int32)
            tokens[: len(segment.tokens)] = segment.tokens
            known, ended = np.int32(len(segment.tokens)), np.bool_(segment.ended)
            text = Text(tokens, known, ended, self._language, self._seed, np.int32(self._segments))
            if not self._step.finished(self.progress, text):
                return text if self._step.can_run(self.progress, text) else None
            self._finish_segment()
        return None

    def receive(self, progress: Progress) -> None:
        self.tokens += progress.tokens[self.progress.length : progress.length].tolist()
        self.progress = progress

    def _finish_segment(self) -> None:
        progress, self.progress = self.progress, self._step.no_progress()
        self.text.segments.popleft()
        self.drafting.add(progress)
        self._segments += 1
        self.cut_offs += not progress.stopped
        if self.cut_offs == 1 and not progress.stopped:
            warnings.warn("the model did not stop speaking; cut off", CutOffWarning, stacklevel=4)


class TokenBatch:
    """A stream must keep its slot."""

    def __init__(self, step: TokenStep, params: PyTree, slots: int) -> None:
        self.step, self._params, self._slots, self._state = step, params, slots, step.idle(slots)

    def fill(self, streams: Mapping[int, TokenStream], wanted: int) -> None:
        """Runs until each stream holds `wanted` tokens, or has no more text to go on."""
        while texts := {
            slot: text
            for slot, stream in streams.items()
            if len(stream.tokens) < wanted and (text := stream.runnable_text())
        }:
            until = np.zeros(self._slots, np.int32)
            for slot in texts:
                stream = streams[slot]
                until[slot] = stream.progress.length + wanted - len(stream.tokens)
                if not stream.progress.passes:
                    self._state = self.step.begin(
                        self._params, self._state, np.int32(slot), stream.speaker
                    )
            text = in_slots(texts, self._slots)
            self._state = self.step.advance(self._params, self._state, text, until)
            # Copies, since the next step reuses these buffers.
            progress = [np.array(x) for x in self._state.progress]
            for slot in texts:
                streams[slot].receive(Progress(*(x[slot] for x in progress)))
