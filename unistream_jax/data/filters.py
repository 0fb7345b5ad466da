"""Which labelled utterances are fit to train on."""

from dataclasses import dataclass

from unistream_jax.audio.timebase import frames_until
from unistream_jax.data.labels import Label
from unistream_jax.errors import Rejected, UserError
from unistream_jax.schema import require_positive, require_range
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.layouts import AsrLayout, SpecialTokens, TimeAlignedLayout, Vocabulary

_LEXICON = Vocabulary(SpecialTokens(), TextTokenizer.empty())


@dataclass(frozen=True)
class Filters:
    """Each check raises `Rejected` with the reason under which the utterance is counted."""

    min_seconds: float = 0.3
    max_seconds: float = 60
    max_disputed: float = 0.1
    min_score: float | None = None  # By default, each aligner's own.
    max_block_frames: int = 32
    max_block_words: int = 32

    def __post_init__(self) -> None:
        require_range(self, 0, 1, "max_disputed", *["min_score"] * (self.min_score is not None))
        require_positive(self, "max_block_frames", "max_block_words")
        if not 0 <= self.min_seconds < self.max_seconds:
            raise UserError("min_seconds must lie between 0 and max_seconds")

    def check_duration(self, label: Label) -> None:
        if label.seconds < self.min_seconds:
            raise Rejected(f"shorter than {self.min_seconds:g} s")
        if label.seconds > self.max_seconds:
            raise Rejected(f"longer than {self.max_seconds:g} s")

    def check_vote(self, disputed: float) -> None:
        if disputed > self.max_disputed:
            raise Rejected(f"over {self.max_disputed:.0%} of its words are disputed")

    def check_blocks(self, label: Label) -> None:
        """By the paper's layouts. No text tokenizer is known yet, so a word counts as a token."""
        ends = [frames_until(word.end, label.frames) for word in label.words or ()]
        blocks = [[0]] * len(ends), ends, label.frames
        AsrLayout(max_block_tokens=self.max_block_words).build(_LEXICON.special_tokens, *blocks)
        TimeAlignedLayout(max_block_frames=self.max_block_frames).build(_LEXICON, *blocks)
