"""The outside judges of an evaluation. One that cannot be loaded costs only its own figures."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unistream_jax.errors import UserError
from unistream_jax.evaluation.hum_judge import HumJudge
from unistream_jax.progress import say
from unistream_jax.torch_models.choice import (
    Recognizer,
    SpeakerJudge,
    open_recognizer,
    open_speaker_judge,
)
from unistream_jax.torch_models.seed_similarity import NAME
from unistream_jax.torch_models.utmos import Utmos


@dataclass
class Panel:
    """Each judge is a name, "none", or the judge itself. The defaults are Uni-Stream's paper's."""

    words: str | Recognizer = "openai/whisper-large-v3"
    speakers: str | SpeakerJudge = NAME
    quality: str | Utmos = Utmos.name
    unavailable: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.quality, str) and self.quality not in (Utmos.name, "none"):
            raise UserError(f"the judge of quality is utmos or none, not '{self.quality}'")

    @functools.cached_property
    def recognizer(self) -> Recognizer | None:
        return (
            HumJudge() if self.words == HumJudge.name else self._open(self.words, open_recognizer)
        )

    @functools.cached_property
    def speaker_judge(self) -> SpeakerJudge | None:
        return self._open(self.speakers, open_speaker_judge)

    @functools.cached_property
    def quality_judge(self) -> Utmos | None:
        return self._open(self.quality, lambda _: Utmos())

    def _open(self, judge: Any, open_named: Callable[[str], Any]) -> Any:
        if not isinstance(judge, str):
            return judge
        try:
            return None if judge == "none" else open_named(judge)
        except UserError as error:
            self.unavailable[judge] = str(error).removeprefix(f"{judge}: ")
            say(f"warning: {judge} and its figures are left out: {self.unavailable[judge]}")
            return None
