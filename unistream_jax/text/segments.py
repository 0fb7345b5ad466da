"""Text of any length and script as a queue of token sequences, each short enough to speak."""

import copy
import re
from collections import deque
from dataclasses import dataclass, field

from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.words import WordSplitter

# Thai, Lao, Burmese, Khmer, kana, Han, and their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff01-\uff0f\uff1a-\uff1f\uff61-\uff9f\U00020000-\U0003ffff]"
)
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"'\u201d\u2019)]*$")


def spaced(text: str) -> str:
    """In a script without spaces, each character counts as a word."""
    return _UNSPACED.sub(r" \g<0> ", text)


def _word_tokens(tokenizer: TextTokenizer, word: str) -> tuple[int, ...]:
    return tuple(tokenizer.encode(word)) if _UNSPACED.match(word) else tokenizer.encode_word(word)


def text_tokens(tokenizer: TextTokenizer, text: str) -> list[int]:
    return [token for word in spaced(text).split() for token in _word_tokens(tokenizer, word)]


@dataclass
class Segment:
    tokens: list[int] = field(default_factory=list)
    ended: bool = False


class Segmenter:
    """A segment ends before a word that would not fit, or with a sentence once it is half full.

    `segments` does not depend on how the text is cut into pieces. None of them is empty.
    """

    def __init__(self, tokenizer: TextTokenizer, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens, self._splitter = tokenizer, max_tokens, WordSplitter()
        self.segments: deque[Segment] = deque()
        self._open: Segment | None = None

    def feed(self, piece: str) -> None:
        splitter = copy.copy(self._splitter)  # A refused piece changes nothing.
        words = splitter.feed(spaced(piece))
        self._tokenizer.check_vocabulary(self._tokenizer.spoken_words(words))
        self._splitter = splitter
        for word in words:
            self._add(word)

    def close(self) -> None:
        self.feed(" ")
        self._end()

    def _add(self, word: str) -> None:
        tokens = _word_tokens(self._tokenizer, word)
        if self._open and len(self._open.tokens) + len(tokens) > self._max_tokens:
            self._end()
        for token in tokens:
            if self._open is None:
                self._open = Segment()
                self.segments.append(self._open)
            self._open.tokens.append(token)
            if len(self._open.tokens) == self._max_tokens:
                self._end()
        if (
            self._open
            and _SENTENCE_END.search(word)
            and 2 * len(self._open.tokens) >= self._max_tokens
        ):
            self._end()

    def _end(self) -> None:
        if self._open:
            self._open.ended, self._open = True, None
