"""Command-line options that replace a model's own sampling settings."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.serving.tts import TtsModel


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """Sampling settings. One that is not given is the model's own."""

    steps: int | None = None
    """The number of solver steps or mean-flow evaluations; by default the model's own."""
    temperature: float | None = None
    """The sampling temperature; by default the model's own."""
    text_guidance: float | None = None
    """Uni-Stream only: the classifier-free guidance scale of the text."""
    voice_guidance: float | None = None
    """Uni-Stream only: the classifier-free guidance scale of the voice prompt."""
    heads: int | None = None
    """FlashTTS only: how many MTP heads draft tokens; by default all."""
    verification: Literal["exact", "top_k"] | None = None
    """FlashTTS only: how drafts are verified. The authors' top_k is faster, and changes results."""

    def sampling(self, model: "TtsModel") -> Any:
        """Returns the model's settings with the given ones replaced."""
        values = {field.name: getattr(self, field.name) for field in fields(SamplingOptions)}
        given = {name: value for name, value in values.items() if value is not None}
        for name in given:
            if not hasattr(model.sampling, name):
                raise UserError(f"{model.name}: --{name.replace('_', '-')} is for another system")
        return replace(model.sampling, **given)
