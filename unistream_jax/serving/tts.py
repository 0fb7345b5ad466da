"""What the two systems that speak have in common."""

import abc
import contextlib
import functools
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import CutOffWarning
from unistream_jax.serving.arguments import Voice, of_type, whole_number
from unistream_jax.serving.model import LoadedModel
from unistream_jax.serving.pool import Results, Session, StreamResult

_WARMING_UP = threading.Lock()


class TtsRequest(NamedTuple):
    text: str
    voice: Voice | None = None
    language: str | None = None


class BaseTtsSession(Session[Samples]):
    """The audio depends neither on how the text is cut into pieces, nor on other sessions.

    `feed` and `close` take their text at once, and make audio as their result is iterated.
    What one result leaves unmade comes out of the next.
    """

    @property
    @abc.abstractmethod
    def seconds_spoken(self) -> float: ...

    @abc.abstractmethod
    def _put(self, text: str) -> None: ...

    def put(self, text: str) -> None:
        with self._pool.lock():
            self._require_open()
            self._put(of_type(text, str, "text"))
            self.fed += len(text)

    def feed(self, text: str) -> Iterator[Samples]:
        """Takes any piece of text, even part of a word. Yields 24 kHz audio.

        A piece that is refused is dropped whole, and so is the word that was refused.
        """
        self.put(text)
        return Results(self)

    def close(self) -> Iterator[Samples]:
        """Ends the text, and yields the remaining audio."""
        self.end()
        return Results(self)


def checked_options(language: str | None, seed: int) -> tuple[str, int]:
    tag = "" if language is None else of_type(language, str, "language")
    return tag, whole_number(seed, "seed")


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """Ignores cut-offs. Two threads at once could leave the warning filter in place for good."""
    with _WARMING_UP, warnings.catch_warnings(category=CutOffWarning, action="ignore"):
        yield


class TtsModel(LoadedModel, abc.ABC):
    title = "TTS"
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
        self, orders: Iterable[TtsRequest | str], slots: int, seed: int = 0
    ) -> Iterator[StreamResult[Samples]]:
        """An order may be a text alone. One that is refused has its error; the rest go on."""
        pool = self.speakers(slots)
        return pool.serve(
            (functools.partial(pool.speak, x.voice, language=x.language, seed=seed), [(x.text,)])
            for x in (
                TtsRequest(*x) if isinstance(x, tuple | list) else TtsRequest(x) for x in orders
            )
        )

    def forget_voices(self) -> None:  # noqa: B027
        """Drops the voice prompts that were kept for reuse, if any are."""

    def warm_up_request(self) -> TtsRequest:
        tone = np.sin(np.arange(SAMPLE_RATE) / 20), SAMPLE_RATE
        return TtsRequest(min(self.text.vocabulary or ["a"]), tone)
