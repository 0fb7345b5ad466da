"""Error rates of altered recordings, by a judge that also hears the originals."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from unistream_jax.audio.timebase import Samples
from unistream_jax.data.labels import Label
from unistream_jax.evaluation.error_rates import NORMALIZER, error_rates
from unistream_jax.judges.choice import Recognizer
from unistream_jax.judges.whisper import Whisper

_UNSPACED = ("zh", "ja", "th", "yue")


@dataclass
class Listener:
    """An utterance with no transcript is scored against what the judge heard in its original."""

    judge: Recognizer
    _references: list[tuple[str, str]] = field(default_factory=list)  # (text, language)

    def original(self, label: Label, samples: Samples) -> dict[str, str]:
        heard = self.judge.transcribe(samples, label.language)
        self._references.append((label.text or heard, label.language))
        return {"id": label.id, "text": label.text, "heard_in_source": heard}

    def rates(self, heard: Sequence[str], prefix: str = "") -> dict[str, float]:
        """`heard` has a text for each original, in order."""
        pairs = [
            (self._standard(reference, language), self._standard(text, language))
            for (reference, language), text in zip(self._references, heard, strict=True)
        ]
        return {prefix + name: x for name, x in error_rates(*zip(*pairs, strict=True)).items()}

    @property
    def protocol(self) -> dict[str, str]:
        first = "Whisper's for English, simplified Chinese; " * isinstance(self.judge, Whisper)
        return {"judge": self.judge.name, "normalizer": first + NORMALIZER}

    def _standard(self, text: str, language: str) -> str:
        if isinstance(self.judge, Whisper):
            text = self.judge.standardize(text, language)
        if language.partition("-")[0] in _UNSPACED:
            return "".join(filter(str.isalnum, text))
        return text
