"""Which labelled utterances are fit to train on."""

import itertools
from collections import Counter
from dataclasses import dataclass

from unistream_jax.audio.timebase import frames_until
from unistream_jax.data.labels import Label
from unistream_jax.errors import Rejected, UserError
from unistream_jax.schema import require_positive, require_range

# The blocks of the Uni-Stream paper. A test keeps these in step with that system's layouts.
_ASR_FRAMES, _ASR_LOOKAHEAD, _TTS_WORDS = 4, 3, 2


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
        """Checks the ASR and TTS blocks. No tokenizer is known yet, so a word is one token."""
        frames = label.frames
        ends = [frames_until(word.end, frames) for word in label.words or ()]
        if not ends:
            raise Rejected("no words")
        last_step = (frames - _ASR_LOOKAHEAD) // _ASR_FRAMES
        steps = (max(min((end - 1) // _ASR_FRAMES, last_step), 0) for end in ends)
        if max(Counter(itertools.accumulate(steps, max)).values()) > self.max_block_words:
            raise Rejected(f"a block has over {self.max_block_words} tokens")
        cuts, inner = [0], ends[_TTS_WORDS - 1 : -1 : _TTS_WORDS]
        if frames <= len(inner):
            raise Rejected("fewer frames than blocks")
        for latest, end in enumerate(inner, frames - len(inner)):  # Each block gets a frame.
            cuts.append(min(max(end, cuts[-1] + 1), latest))
        if max(b - a for a, b in itertools.pairwise([*cuts, frames])) > self.max_block_frames:
            raise Rejected(f"a block has over {self.max_block_frames} frames")
