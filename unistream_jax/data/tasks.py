"""Settings for one task's training data."""

from dataclasses import dataclass

from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.tts_layouts import TimeAlignedLayout, TtsLayout
from unistream_jax.errors import UserError
from unistream_jax.schema import require_positive, require_range


@dataclass(frozen=True)
class Source:
    """The latents that a stage wrote, or a random `hours` of them.

    Its share of a task is its duration times `repeats`.
    """

    latents: str
    repeats: float = 1.0
    hours: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "repeats", *([] if self.hours is None else ["hours"]))


@dataclass(frozen=True, kw_only=True)
class _Task:
    sources: tuple[Source, ...]
    rows: int  # Per step, over all devices.
    row_length: int

    def __post_init__(self) -> None:
        require_positive(self, "rows", "row_length")
        if not self.sources:
            raise UserError("a task needs a source")


@dataclass(frozen=True, kw_only=True)
class AsrTask(_Task):
    layout: AsrLayout = AsrLayout()


@dataclass(frozen=True, kw_only=True)
class TtsTask(_Task):
    layout: TtsLayout = TimeAlignedLayout()
    # The shares of utterances that train the two weaker guidance branches.
    without_voice: float = 0.1
    without_voice_and_text: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 0.5, "without_voice", "without_voice_and_text")
