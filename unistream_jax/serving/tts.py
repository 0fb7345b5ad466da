"""The bases of a TTS model and of its sessions."""

import abc
import contextlib
import functools
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import CutOffWarning
from unistream_jax.serving.arguments import Voice, of_type, whole_number
from unistream_jax.serving.model import LoadedModel
from unistream_jax.serving.pool import Results, Session, StreamResult

_WARMING_UP = threading.Lock()


class TtsRequest(NamedTuple):
    """A text for `synthesize_all`, with its voice prompt and its language tag."""

    text: str
    voice: Voice | None = None
    language: str | None = None


class BaseTtsSession(Session[Samples]):
    """A TTS stream. Its audio depends neither on how the text is split nor on other sessions.

    `feed` and `close` take their text at once, and generate audio as their result is iterated.
    Audio that is not read from one result comes out of the next.
    """

    @property
    @abc.abstractmethod
    def seconds_spoken(self) -> float:
        """The duration of the audio that it has generated so far."""

    @abc.abstractmethod
    def _put(self, text: str) -> None: ...

    def put(self, text: str) -> None:
        """Queues text for the pool's next steps."""
        with self._pool.lock():
            self._require_open()
            self._put(of_type(text, str, "text"))
            self.fed += len(text)

    def feed(self, text: str) -> Iterator[Samples]:
        """Takes any piece of text, even part of a word, and yields 24 kHz audio.

        A piece that is refused is dropped whole, and so is the word that was refused.
        """
        self.put(text)
        return Results(self)

    def close(self) -> Iterator[Samples]:
        """Ends the text, and yields the remaining audio."""
        self.end()
        return Results(self)


def checked_options(language: str | None, seed: int) -> tuple[str, int]:
    """Checks a session's options, and returns its language tag, or "" for none, and its seed."""
    tag = "" if language is None else of_type(language, str, "language")
    return tag, whole_number(seed, "seed")


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """Ignores cut-offs. Two threads at once could leave the warning filter in place for good."""
    with _WARMING_UP, warnings.catch_warnings(category=CutOffWarning, action="ignore"):
        yield


class TtsModel(LoadedModel, abc.ABC):
    """A model that can synthesize speech. A subclass implements `speakers` and `warm_up`.

    Attributes:
        sampling: Its default sampling settings, as a dataclass.
    """

    title = "TTS"
    sampling: Any

    @abc.abstractmethod
    def speakers(self, slots: int, sampling: Any = None) -> Any:
        """Returns a pool that batches up to `slots` TTS streams. Its `speak` starts one."""

    @abc.abstractmethod
    def warm_up(self, slots: int = 1) -> None:
        """Compiles every step for pools of this size now, so that no stream waits for that."""

    @compilation_cache()
    def speak(
        self, voice: Any = None, *, language: str | None = None, seed: int = 0, sampling: Any = None
    ) -> Any:
        """Starts a TTS stream, which takes text with `feed` and ends with `close`.

        Args:
            voice: The voice prompt: an audio file, or a pair (samples, rate).
            language: A tag such as `en` or `zh`, which decides how numbers are read.
            seed: The seed of the sampling noise.
            sampling: Settings in place of the model's own `sampling`.
        """
        return self.speakers(1, sampling).speak(voice, language=language, seed=seed)

    def synthesize(self, text: str, voice: Any = None, **options: Any) -> Samples:
        """Returns a whole text as 24 kHz audio. It takes the options of `speak`."""
        session = self.speak(voice, **options)
        return np.concatenate([np.zeros(0, np.float32), *session.feed(text), *session.close()])

    @compilation_cache()
    def synthesize_all(
        self, requests: Iterable[TtsRequest | str], slots: int, seed: int = 0
    ) -> Iterator[StreamResult[Samples]]:
        """Yields a result for each request, in order. One that is refused has its `error` set.

        Args:
            requests: Each is a text, or a tuple (text, voice) or (text, voice, language).
            slots: How many streams run as one batch.
            seed: The seed of every stream's sampling noise.
        """
        pool = self.speakers(slots)
        typed = (TtsRequest(*x) if isinstance(x, tuple | list) else TtsRequest(x) for x in requests)
        return pool.serve(
            (functools.partial(pool.speak, x.voice, language=x.language, seed=seed), [(x.text,)])
            for x in typed
        )

    def forget_voices(self) -> None:
        """Drops any cached voice prompts."""

    def warm_up_request(self) -> TtsRequest:
        """Returns a short request that this model accepts."""
        tone = np.sin(np.arange(SAMPLE_RATE) / 20), SAMPLE_RATE
        return TtsRequest(min(self.text.vocabulary or ["a"]), tone)
