"""What every corpus reader yields."""

import re
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.recording import Recording
from unistream_jax.audio.timebase import Samples

_HELD_OUT_SUBSET = re.compile(r"(dev|test)[-_](clean|other)[a-z0-9_.-]*")
_LANGUAGE_NAMES = {
    "english": "en",
    "chinese": "zh",
    "mandarin": "zh",
    "german": "de",
    "french": "fr",
    "spanish": "es",
    "italian": "it",
    "portuguese": "pt",
    "dutch": "nl",
    "polish": "pl",
    "russian": "ru",
    "japanese": "ja",
    "korean": "ko",
    "vietnamese": "vi",
}


@dataclass(frozen=True, slots=True)
class Word:
    """A word and its time in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Utterance:
    """`audio` is a file, or 24 kHz samples. Word times count from the start of `span`."""

    id: str
    audio: Path | Recording | Samples
    speaker: str
    text: str = ""
    words: tuple[Word, ...] | None = None
    split: str | None = None
    language: str = ""  # A lower-case tag such as "en" or "zh-cn", where it is known.
    span: tuple[float, float | None] | None = None  # Seconds of the file; None runs to its end.


@dataclass(frozen=True)
class Problem:
    """An item that cannot be used. The message names it and the cause."""

    message: str


def language_tag(given: str | None) -> str:
    name = (given or "").strip().lower()
    return _LANGUAGE_NAMES.get(name, name)


def libri_split(subset: str) -> str | None:
    """The `dev-*` and `test-*` subsets become splits of those names, so nothing trains on them."""
    return subset.lower() if _HELD_OUT_SUBSET.fullmatch(subset.lower()) else None
