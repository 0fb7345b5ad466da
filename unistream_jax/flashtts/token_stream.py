"""Streaming inference of the language model: from text in pieces to speech tokens."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float, Int, PyTree

from unistream_jax.flashtts.batches import NO_TEXT, text_tokens
from unistream_jax.flashtts.token_step import Progress, Text, TokenStep
from unistream_jax.serving.pool import in_slots
from unistream_jax.text.english import goes_on_after
from unistream_jax.text.incoming import IncomingText
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.words import spaced

_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"'\u201d\u2019)]*$")


@dataclass
class Segment:
    """The text tokens of one sequence, and its speech tokens once it has been synthesized."""

    tokens: list[int] = field(default_factory=list)
    ended: bool = False
    speech: Any = None


class Segmenter:
    """Cuts the words of the TTS front end into segments that fit the language model.

    A segment ends before a word that would not fit, or with a sentence once it is half full.
    `segments` does not depend on how the text is cut into pieces. None of them is empty.
    """

    def __init__(self, tokenizer: TextTokenizer, max_tokens: int, language: str = "") -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._text, self.segments = IncomingText(tokenizer, language), deque[Segment]()
        self._open = Segment()  # It joins `segments` with its first token.

    def feed(self, piece: str) -> None:
        self._text.feed(piece, self._add)

    def close(self) -> None:
        self._text.feed("", self._add, last=True)
        self._end()

    def _add(self, words: list[str]) -> None:
        for word in spaced(" ".join(words)).split():
            tokens = text_tokens(self._tokenizer, word)
            if len(self._open.tokens) + len(tokens) > self._max_tokens:
                self._end()
            for token in tokens:
                if not self._open.tokens:
                    self.segments.append(self._open)
                self._open.tokens.append(token)
                if len(self._open.tokens) == self._max_tokens:
                    self._end()
            half_full = 2 * len(self._open.tokens) >= self._max_tokens
            if half_full and _SENTENCE_END.search(word) and not goes_on_after(word):
                self._end()

    def _end(self) -> None:
        self._open.ended, self._open = True, Segment()


@dataclass
class DraftCounts:
    """The counts of speculative decoding, over a stream's finished segments.

    Attributes:
        tokens: The number of speech tokens.
        passes: The number of backbone passes.
        checked: Each MTP head's number of draft tokens that followed only accepted ones.
        accepted: The number of those that were accepted.
    """

    tokens: int
    passes: int
    checked: Int[np.ndarray, " heads"]
    accepted: Int[np.ndarray, " heads"]

    def add(self, progress: Progress) -> None:
        self.tokens += int(progress.length)
        self.passes += int(progress.passes)
        self.checked += progress.checked
        self.accepted += progress.accepted


def drafting_summary(counts: Sequence[DraftCounts]) -> dict[str, Any]:
    """Returns the speech tokens per backbone pass, and each MTP head's acceptance rate."""
    tokens, passes, checked, accepted = map(sum, zip(*map(astuple, counts), strict=True))
    acceptance = np.round(accepted / np.maximum(checked, 1), 3).tolist()
    return {"tokens_per_pass": round(tokens / passes, 3), "acceptance_by_head": acceptance}


class TokenStream:
    """The host's record of one stream. Each segment is its own sequence, so memory is bounded."""

    def __init__(
        self,
        step: TokenStep,
        tokenizer: TextTokenizer,
        speaker: Float[np.ndarray, " speaker"],
        language: int,
        seed: int,
    ) -> None:
        self._step, self.language, self.seed = step, language, np.uint32(seed % 2**32)
        self._max_text_tokens = step.model.config.layout.max_text_tokens
        tag = step.model.config.layout.languages[language - 1] if language else ""
        self.speaker, self.text = speaker, Segmenter(tokenizer, self._max_text_tokens, tag)
        self.tokens: list[int] = []  # The speech tokens that have not been taken yet.
        self.progress = step.no_progress()
        self.drafting = DraftCounts(0, 0, *np.zeros((2, step.heads), int))
        self.cut_offs = self._segments = 0

    def runnable_text(self) -> Text | None:
        """Returns the next pass's text, or None if the model must wait for text or is done."""
        while self.text.segments:
            segment, language = self.text.segments[0], np.int32(self.language)
            tokens = np.full(self._max_text_tokens + 1, NO_TEXT, np.int32)
            tokens[: len(segment.tokens)] = segment.tokens
            known, ended = np.int32(len(segment.tokens)), np.bool_(segment.ended)
            text = Text(tokens, known, ended, language, self.seed, np.int32(self._segments))
            if not self._step.finished(self.progress, text):
                return text if self._step.can_run(self.progress, text) else None
            progress, self.progress = self.progress, self._step.no_progress()
            self.text.segments.popleft().speech = progress.tokens[: progress.length]
            self.drafting.add(progress)
            self._segments += 1
            self.cut_offs += not progress.stopped
        return None

    def receive(self, progress: Progress) -> None:
        self.tokens += progress.tokens[self.progress.length : progress.length].tolist()
        self.progress = progress


class TokenBatch:
    """Decodes streams together. A stream must keep its slot."""

    def __init__(self, step: TokenStep, params: PyTree, slots: int) -> None:
        self.step, self._params, self._slots, self._state = step, params, slots, step.idle(slots)

    def fill(self, streams: Mapping[int, TokenStream], wanted: int) -> None:
        """Runs until each stream holds `wanted` tokens, or runs out of text."""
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
