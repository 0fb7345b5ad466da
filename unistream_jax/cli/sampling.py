"""Command-line options that replace a model's own sampling settings."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.serving.tts import TtsModel


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    steps: int | None = None
    """Solver steps or mean-flow evaluations. This and the next five default to the model's own."""
    temperature: float | None = None
    text_guidance: float | None = None
    """Uni-Stream only."""
    voice_guidance: float | None = None
    """Uni-Stream only."""
    heads: int | None = None
    """FlashTTS only: how many draft heads to use."""
    verification: Literal["exact", "top_k"] | None = None
    """FlashTTS only: top_k is the authors' rule, which is faster and changes the result."""

    def sampling(self, model: "TtsModel") -> Any:
        values = {field.name: getattr(self, field.name) for field in fields(SamplingOptions)}
        given = {name: value for name, value in values.items() if value is not None}
        for name in given:
            if not hasattr(model.sampling, name):
                raise UserError(f"{model.name}: --{name.replace('_', '-')} is for another system")
        return replace(model.sampling, **given)
