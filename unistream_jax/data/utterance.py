"""The utterances that corpus readers yield, and the normal forms of their fields."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from unistream_jax.audio.recording import Recording
from unistream_jax.audio.timebase import Samples
from unistream_jax.errors import UserError

_NO_SPEAKER = ("n/a", "nan", "null", "none", "unknown")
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
    """A word with its timestamps.

    Attributes:
        text: The word as the transcript spells it.
        start: The second at which it starts, from the start of its utterance.
        end: The second at which it ends.
    """

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Utterance:
    """One item of a corpus, as a reader yields it.

    Attributes:
        id: A name that is unique in the corpus.
        audio: The audio file, at any sample rate. Only synthetic corpora give 24 kHz samples.
        speaker: The speaker's name. If it is empty, each recording counts as a speaker.
        text: The transcript.
        words: The timed words. With None an aligner finds them, and `()` means no speech.
        split: A name such as "validation" or "test". With None, it follows the names of the
            folders, or else is drawn. "train" keeps the utterance out of that draw.
        language: A lower-case tag such as "en" or "zh-cn", where it is known.
        span: The (start, end) in seconds, for a part of the file. An end of None is the file's.
        guessed: The indices of the words whose timestamps are interpolated.
        duration: The seconds that a manifest states, which may be rounded.
        manifest: The file that lists the utterance.
    """

    id: str
    audio: Path | Recording | Samples
    speaker: str
    text: str = ""
    words: tuple[Word, ...] | None = None
    split: str | None = None
    language: str = ""
    span: tuple[float, float | None] | None = None
    guessed: tuple[int, ...] = ()
    duration: float | None = None
    manifest: Path | None = field(default=None, compare=False, repr=False)

    @property
    def location(self) -> Path:
        """The audio's path, in which an archive counts as a folder."""
        if isinstance(audio := self.audio, Recording):
            return audio.path / audio.member[0].lstrip("/") if audio.member else audio.path
        return cast(Path, audio)


@dataclass(frozen=True)
class Problem:
    """An item that cannot be used. The message names it and the cause."""

    message: str


Items = Iterator[Utterance | Problem]


def language_tag(given: str | None) -> str:
    """Returns a tag such as "zh-cn" for a tag in any spelling, or for a language's name."""
    name = (given or "").strip().lower().replace("_", "-")
    return _LANGUAGE_NAMES.get(name, name)


def speaker_name(given: object) -> str:
    """Returns the name in lower case, or nothing for a placeholder such as "unknown"."""
    name = unicodedata.normalize("NFC", str(given)).strip().lower()
    return "" if name in _NO_SPEAKER else name


def is_test(split: str | None) -> bool:
    """Returns whether a split is a test set, which is neither corrected nor filtered."""
    return split not in (None, "train", "validation")


def checked_language(given: str) -> str:
    tag = language_tag(given)
    if tag and not re.fullmatch("[a-z]{2,3}(-[a-z0-9]+)*", tag):
        raise UserError(f"'{given}' is no language tag, such as en, de or zh-CN")
    return tag
