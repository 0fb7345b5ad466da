"""What every corpus reader yields."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from unistream_jax.audio.recording import Recording
from unistream_jax.audio.timebase import Samples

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
    """A word and its time in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Utterance:
    """`audio` is a file, or 24 kHz samples. Word times count from the start of `span`."""

    id: str
    audio: Path | Recording | Samples
    speaker: str  # Empty where it is unknown. `catalogue` then names the recording.
    text: str = ""
    words: tuple[Word, ...] | None = None
    split: str | None = None
    language: str = ""  # A lower-case tag such as "en" or "zh-cn", where it is known.
    span: tuple[float, float | None] | None = None  # Seconds of the file; None runs to its end.
    guessed: tuple[int, ...] = ()  # The words whose times are interpolated.
    duration: float | None = None  # As a manifest states it, which may be rounded.
    manifest: Path | None = field(default=None, compare=False, repr=False)  # What lists it.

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


def language_tag(given: str | None) -> str:
    name = (given or "").strip().lower().replace("_", "-")
    return _LANGUAGE_NAMES.get(name, name)


def speaker_name(given: object) -> str:
    """In lower case, and empty for the usual ways of writing that there is none."""
    name = unicodedata.normalize("NFC", str(given)).strip().lower()
    return "" if name in _NO_SPEAKER else name
