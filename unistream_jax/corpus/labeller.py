"""Votes on each transcript, times its words, and decides whether to keep the utterance."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unistream_jax.audio.timebase import frames_until
from unistream_jax.batching import in_groups
from unistream_jax.corpus.label_sources import GROUP_SECONDS, Aligners, Clips, LabelSource, Mismatch
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import Rejected, UserError
from unistream_jax.labels.merge import TimingErrorModel
from unistream_jax.labels.timing import Timing, Unaligned, UnknownLanguage, transferred
from unistream_jax.labels.transcript import differs, spoken
from unistream_jax.labels.vote import vote
from unistream_jax.schema import require_positive, require_range
from unistream_jax.text.transcripts import marks_no_speech
from unistream_jax.text.words import spaced, split_words

_REFERENCE_UTTERANCES, _LEAST_REFERENCE_WORDS = 200, 20
# The blocks of the Uni-Stream paper. A test keeps these in step with that system's layouts.
_ASR_FRAMES, _ASR_LOOKAHEAD, _TTS_WORDS = 4, 3, 2


@dataclass(frozen=True)
class Filters:
    """The limits within which `label` keeps an utterance. Each check raises `Rejected`.

    Attributes:
        min_seconds: The shortest duration.
        max_seconds: The longest duration.
        max_disputed: The largest share of words for which the vote finds no majority.
        min_score: The lowest alignment score, from 0 to 1. By default, each aligner has its own.
        max_block_frames: The most frames in a TTS block of two words.
        max_block_words: The most words in an ASR block.
    """

    min_seconds: float = 0.3
    max_seconds: float = 60
    max_disputed: float = 0.1
    min_score: float | None = None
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


@dataclass
class LabelOutcome:
    """What became of one utterance.

    Attributes:
        label: Its new label.
        dropped: The reason for which it is dropped, if it is.
        disputed: The share of its words for which the vote found no majority.
        score: Its alignment score.
        unknown_language: Whether no aligner knows its language.
    """

    label: Label
    dropped: str = ""
    disputed: float | None = None
    score: float | None = None
    unknown_language: bool = False


@dataclass
class Labeller:
    hypotheses: Sequence[LabelSource]
    aligners: Aligners
    filters: Filters
    language: str = ""  # It applies to the utterances that have none.

    def __call__(self, clips: Clips, is_test: bool) -> list[LabelOutcome]:
        """A test set is only timed: votes and filters would flatter the scores on it."""
        stored = clips.labels
        clips = replace(clips, labels=[self._with_language(label) for label in stored])
        outcomes = [LabelOutcome(label) for label in clips.labels]
        hypotheses = [source.texts(clips) for source in self.hypotheses if not is_test]
        transcripts: list[list[str]] = []
        for index, (outcome, label) in enumerate(zip(outcomes, stored, strict=True)):
            # `prepare` could only guess how to read the digits of an unnamed language.
            text = (outcome.label.language != label.language and label.written) or label.text
            try:
                texts = [each[index] for each in hypotheses]
                words = split_words(label.text) if is_test else self._words(outcome, text, texts)
            except (Rejected, UserError) as reason:
                outcome.dropped, words = str(reason).partition(":")[0], []
            transcripts.append(words)
        found = self.aligners(clips, transcripts)
        for outcome, words, timing in zip(outcomes, transcripts, found, strict=True):
            try:
                if words:
                    self._time(outcome, words, timing, is_test)
            except (Rejected, Unaligned) as reason:
                outcome.dropped = "" if is_test else str(reason)
        return outcomes

    def _with_language(self, label: Label) -> Label:
        return replace(label, language=label.language or self.language)

    def _words(self, outcome: LabelOutcome, text: str, texts: Sequence[str | None]) -> list[str]:
        label = outcome.label
        if label.words == () or marks_no_speech(text):
            outcome.label = replace(label, words=(), untimed_text="", guessed=())
            return []
        words = split_words(spaced(said := spoken(text, label.language)))
        if not label.written and differs(text, said):
            outcome.label = replace(label, written=text)
        for source, hypothesis in zip(self.hypotheses, texts, strict=True):
            if hypothesis is None:
                raise Rejected(f"{source.name.replace(':', '')} has no hypothesis for it")
        if texts:
            others = (
                split_words(spaced(spoken(str(hypothesis), label.language))) for hypothesis in texts
            )
            words, outcome.disputed = vote(words, *others)
            self.filters.check_vote(outcome.disputed)
            if differs(said, " ".join(words)):
                outcome.label = replace(label, written="")
        if not words:
            raise Rejected("no transcript")
        return words

    def _time(
        self, outcome: LabelOutcome, words: list[str], timing: Timing | Unaligned, is_test: bool
    ) -> None:
        label = outcome.label
        if isinstance(timing, UnknownLanguage):
            outcome.unknown_language = True
            if not label.words:
                outcome.label = replace(label, untimed_text=" ".join(words))
                return
            timing = transferred(label.words, words, label.guessed)
        if isinstance(timing, Mismatch):
            outcome.score = timing.timing.score
            timing = timing.timing if is_test else timing
        if isinstance(timing, Unaligned):
            raise timing
        outcome.label, outcome.score = timing.applied(label, words), timing.score
        if not is_test:
            self.filters.check_blocks(outcome.label)


def fit_error_models(
    sources: Sequence[LabelSource], reference: DataSet
) -> dict[str, TimingErrorModel]:
    """Fits each source against the timestamps of the reference's `validation` or `train` split."""
    split = reference["validation" if "validation" in reference.splits else "train"]
    timed = np.flatnonzero(split.index["words"] > 0)
    chosen = sorted(np.random.default_rng(0).permutation(timed)[:_REFERENCE_UTTERANCES].tolist())
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {source.name: [] for source in sources}
    for group in in_groups(chosen, lambda index: split.labels[index].seconds, GROUP_SECONDS):
        clips = Clips(split.read_labels(group), [split.audio(index) for index in group])
        true = [label.words or () for label in clips.labels]
        transcripts = [[word.text for word in words] for words in true]
        for source in sources:
            for timing, words in zip(source.times(clips, transcripts), true, strict=True):
                if isinstance(timing, Timing):
                    known = np.array([(word.start, word.end) for word in words])
                    sure = ~timing.guessed
                    pairs[source.name] += zip(timing.times[sure], known[sure], strict=True)
    for name, found in pairs.items():
        if len(found) < _LEAST_REFERENCE_WORDS:
            raise UserError(
                f"{reference.folder}: {name} and this reference both time only {len(found)} words; "
                f"fitting needs {_LEAST_REFERENCE_WORDS}"
            )
    return {
        name: TimingErrorModel.fitted(*np.swapaxes(found, 0, 1)) for name, found in pairs.items()
    }
