"""What the two systems that speak have in common."""

import abc
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from unistream_jax.audio.timebase import Samples
from unistream_jax.errors import CutOffWarning
from unistream_jax.streaming.voice import Voice
from unistream_jax.text.tokenizer import TextTokenizer


class SpeechSession(Protocol):
    def feed(self, text: str) -> Iterator[Samples]: ...

    def close(self) -> Iterator[Samples]: ...

    @property
    def seconds_spoken(self) -> float: ...

    @property
    def cut_offs(self) -> int: ...


class Speaking(abc.ABC):
    name: str
    text: TextTokenizer
    sampling: Any  # The model's own settings, as a dataclass.

    @abc.abstractmethod
    def speak(
        self,
        voice: Voice | None = None,
        *,
        language: str | None = None,
        seed: int = 0,
        sampling: Any = None,
    ) -> SpeechSession: ...

    @abc.abstractmethod
    def warm_up(self) -> None: ...

    def synthesize(self, text: str, voice: Any = None, **options: Any) -> Samples:
        """A whole text through one session. It takes the options of `speak`."""
        session = self.speak(voice, **options)
        return np.concatenate([np.zeros(0, np.float32), *session.feed(text), *session.close()])

    def say_a_word(self, voice: Voice | None) -> None:
        with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
            self.synthesize(min(self.text.vocabulary or ["a"]), voice)
