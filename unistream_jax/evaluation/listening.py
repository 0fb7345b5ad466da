"""Error rates of altered recordings, by a judge that also hears the originals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unistream_jax.audio.timebase import Samples
from unistream_jax.data.labels import Label
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.protocols import PROTOCOLS, Protocol
from unistream_jax.torch_models.choice import Recognizer
from unistream_jax.torch_models.whisper import Whisper


@dataclass
class Listener:
    """An utterance with no transcript is scored against what the judge heard in its original."""

    judge: Recognizer

    @property
    def rules(self) -> Protocol:
        return PROTOCOLS["whisper" if isinstance(self.judge, Whisper) else "plain"]

    @property
    def settings(self) -> dict[str, str]:
        rules = self.rules
        return {"judge": self.judge.name, "protocol": rules.name, "normalizer": rules.normalizer}

    def hear(
        self, label: Label, original: Samples, altered: Sequence[Samples]
    ) -> list[dict[str, Any]]:
        """The original's errors, and then each altered one's."""
        heard = self.judge.transcribe([original, *altered], [label.language] * (1 + len(altered)))
        return [self.scored(label, label.text or heard[0], text) for text in heard]

    def scored(self, label: Label, reference: str, heard: str) -> dict[str, Any]:
        return {"text": reference, "heard": heard} | self.rules.errors(
            reference, heard, label.language
        )


def source_rates(items: Sequence[dict[str, Any]]) -> dict[str, float]:
    sources = [item["source"] for item in items if "source" in item]
    return {f"source_{name}": x for name, x in metrics.scores(sources).items()} if sources else {}
