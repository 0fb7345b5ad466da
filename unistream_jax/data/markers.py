"""The tokens that give a sequence its structure."""

from dataclasses import astuple, dataclass, fields
from typing import NamedTuple, Self

from unistream_jax.text.tokenizer import TextTokenizer


@dataclass(frozen=True)
class Markers:
    """Token ids. The defaults are VibeVoice's, and spare rows of Qwen's table for the new ones."""

    eos: int = 151643
    listen_start: int = 151646
    listen_end: int = 151647
    speech_start: int = 151652
    speech_end: int = 151653
    frame: int = 151654  # Stands in for a speech frame, and as a target means "continue".
    chunk_end: int = 151665
    asr_task: int = 151666
    tts_task: int = 151667
    lookahead: int = 151668
    input_end: int = 151669

    @classmethod
    def after(cls, text_tokens: int) -> Self:
        """Markers that follow a tokenizer's own ids, so that no text can spell one."""
        return cls(*range(text_tokens, text_tokens + len(fields(cls))))

    @classmethod
    def for_table(cls, rows: int, text_tokens: int) -> Self:
        """For a pretrained table: VibeVoice's where it has Qwen's spare rows, or else new ones."""
        qwen = cls()
        return qwen if text_tokens <= qwen.asr_task <= qwen.last < rows else cls.after(text_tokens)

    @property
    def last(self) -> int:
        return max(astuple(self))


class Lexicon(NamedTuple):
    """All that a model's tokens can be."""

    markers: Markers
    text: TextTokenizer
