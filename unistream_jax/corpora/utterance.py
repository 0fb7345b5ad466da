"""What every corpus reader yields."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.timebase import Samples


@dataclass(frozen=True, slots=True)
class Word:
    """A word and its time in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Utterance:
    """One recording. `audio` is a file, or 24 kHz samples."""

    id: str
    audio: Path | Samples
    speaker: str
    text: str = ""
    words: tuple[Word, ...] | None = None
    split: str | None = None
    language: str = ""  # A lower-case tag such as "en" or "zh-cn", where it is known.


@dataclass(frozen=True)
class Problem:
    """An item that cannot be used. The message names it and the cause."""

    message: str


def split_words(text: str) -> list[str]:
    """The words of a transcript. Punctuation that stands alone joins its neighbour."""
    words: list[str] = []
    opening = ""
    for piece in text.split():
        if any(c in "&%@#" or unicodedata.category(c)[0] in "LNS" for c in piece):
            words.append(opening + piece)
            opening = ""
        elif words:
            words[-1] += piece
        else:
            opening += piece
    return words
