"""What the two systems that speak have in common."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.streaming.pool import Served, Session
from unistream_jax.streaming.voice import Voice
from unistream_jax.text.tokenizer import TextTokenizer


class Order(NamedTuple):
    text: str
    voice: Voice | None = None
    language: str | None = None


class SpeechSession(Session[Samples]):
    """The audio depends neither on how the text is cut into pieces, nor on other sessions.

    `feed` and `close` take their text at once, and make audio as their result is iterated.
    What one result leaves unmade comes out of the next.
    """

    @property
    @abc.abstractmethod
    def seconds_spoken(self) -> float: ...

    @abc.abstractmethod
    def put(self, text: str) -> None: ...

    def feed(self, text: str) -> Iterator[Samples]:
        """Takes any piece of text, even part of a word. Yields 24 kHz audio."""
        self.put(text)
        return self._run()

    def close(self) -> Iterator[Samples]:
        """Ends the text, and yields the remaining audio."""
        self.end()
        return self._run()


class Speaking(abc.ABC):
    name: str
    text: TextTokenizer
    sampling: Any  # The model's own settings, as a dataclass.

    @abc.abstractmethod
    def speakers(self, slots: int, sampling: Any = None) -> Any:
        """A pool for up to `slots` streams, each of which starts with its `speak`."""

    @abc.abstractmethod
    def warm_up(self, slots: int = 1) -> None: ...

    def speak(
        self, voice: Any = None, *, language: str | None = None, seed: int = 0, sampling: Any = None
    ) -> Any:
        """Starts a stream of speech like `voice`: an audio file, or a pair (samples, rate)."""
        return self.speakers(1, sampling).speak(voice, language=language, seed=seed)

    def synthesize(self, text: str, voice: Any = None, **options: Any) -> Samples:
        """A whole text through one session. It takes the options of `speak`."""
        session = self.speak(voice, **options)
        return np.concatenate([np.zeros(0, np.float32), *session.feed(text), *session.close()])

    def synthesize_all(
        self, orders: Iterable[Order], slots: int, seed: int = 0
    ) -> Iterator[Served[Samples]]:
        """An order that is refused has its error, and the rest go on."""
        pool = self.speakers(slots)
        return pool.serve(
            (functools.partial(pool.speak, x.voice, language=x.language, seed=seed), [(x.text,)])
            for x in orders
        )

    def forget_voices(self) -> None:  # noqa: B027
        """Drops the voice prompts that were kept for reuse, if any are."""

    def trial_order(self) -> Order:
        tone = np.sin(np.arange(SAMPLE_RATE) / 20), SAMPLE_RATE
        return Order(min(self.text.vocabulary or ["a"]), tone)
