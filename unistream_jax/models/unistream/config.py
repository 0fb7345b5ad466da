"""Uni-Stream's architecture and sampling settings."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from jaxtyping import PRNGKeyArray, PyTree

from unistream_jax.data.markers import Markers
from unistream_jax.models.language_model import LanguageModelConfig
from unistream_jax.schema import require_positive, require_range

Prediction = Literal["velocity", "clean"]


@dataclass(frozen=True)
class HeadConfig:
    """The diffusion head. Small ones learn faster when they predict the clean latent."""

    width: int
    hidden: int
    layers: int = 4
    prediction: Prediction = "velocity"

    def __post_init__(self) -> None:
        require_positive(self, "width", "hidden", "layers")


@dataclass(frozen=True)
class UniStreamConfig(LanguageModelConfig):
    """An imported ASR model has no `head`. Training adds rows for markers beyond the table."""

    head: HeadConfig | None
    markers: Markers = Markers()

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        from unistream_jax.models.unistream.model import UniStream  # It imports this module.

        return UniStream(self).init_params(key)

    def with_rows_for_markers(self) -> Self:
        if self.markers.last < self.vocabulary:
            return self
        return replace(self, vocabulary=-(-(self.markers.last + 1) // 32) * 32)

    def for_text_tokens(self, count: int) -> Self:
        """This architecture with a table that fits a newly trained tokenizer."""
        return replace(self, markers=Markers.after(count), vocabulary=count).with_rows_for_markers()


@dataclass(frozen=True)
class Sampling:
    """How a frame is drawn. The defaults are the paper's; each model stores its own."""

    steps: int = 10
    text_guidance: float = 3.0
    voice_guidance: float = 4.0
    temperature: float = 1.0  # Scales the starting noise.

    def __post_init__(self) -> None:
        require_range(self, 1, 999, "steps")
        require_range(self, 0, 100, "text_guidance", "voice_guidance", "temperature")

    @property
    def branch_weights(self) -> tuple[float, float, float]:
        """For the branches (voice and text, text alone, neither). They sum to 1."""
        text, voice = self.text_guidance, self.voice_guidance
        return voice, text - voice, 1 - text
