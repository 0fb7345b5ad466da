"""What the two systems that speak have in common."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError
from unistream_jax.streaming.pool import Served
from unistream_jax.streaming.voice import Voice
from unistream_jax.text.tokenizer import TextTokenizer


class Order(NamedTuple):
    text: str
    voice: Voice | None = None
    language: str | None = None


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

    def synthesize_all(
        self, orders: Iterable[Order], slots: int, seed: int = 0
    ) -> Iterator[Served[Samples]]:
        """An order that is refused has its error, and the rest go on. Here, one at a time."""
        for order in orders:
            try:
                session = self.speak(order.voice, language=order.language, seed=seed)
                yield Served([*session.feed(order.text), *session.close()], session.cut_offs)
            except UserError as error:
                yield Served(error=error)

    def forget_voices(self) -> None:  # noqa: B027
        """Drops the voice prompts that were kept for reuse, if any are."""

    def trial_order(self) -> Order:
        tone = np.sin(np.arange(SAMPLE_RATE) / 20), SAMPLE_RATE
        return Order(min(self.text.vocabulary or ["a"]), tone)
