"""Votes on each transcript, times its words, and decides whether to keep the utterance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unistream_jax.batching import in_groups
from unistream_jax.corpus.aligners import Aligners, Mismatch
from unistream_jax.corpus.label_sources import GROUP_SECONDS, Clips, LabelSource
from unistream_jax.data.filters import Filters
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import Rejected, UserError
from unistream_jax.labels.merge import TimingErrorModel
from unistream_jax.labels.timing import Timing, Unaligned, UnknownLanguage, transferred
from unistream_jax.labels.transcript import differs, spoken
from unistream_jax.labels.vote import vote
from unistream_jax.text.non_speech import marks_no_speech
from unistream_jax.text.words import spaced, split_words

_REFERENCE_UTTERANCES, _LEAST_REFERENCE_WORDS = 200, 20


@dataclass
class LabelOutcome:
    label: Label
    dropped: str = ""  # The reason.
    disputed: float | None = None
    score: float | None = None
    unjudged: bool = False  # No aligner knows its language.


@dataclass
class Labeller:
    hypotheses: Sequence[LabelSource]
    aligners: Aligners
    filters: Filters
    language: str = ""  # Of the utterances that have none.

    def __call__(self, clips: Clips, is_test: bool) -> list[LabelOutcome]:
        """A test set is only timed: votes and filters would flatter the scores on it."""
        stored = clips.labels
        clips = replace(clips, labels=[self._with_language(label) for label in stored])
        verdicts = [LabelOutcome(label) for label in clips.labels]
        opinions = [source.texts(clips) for source in self.hypotheses if not is_test]
        transcripts: list[list[str]] = []
        for index, (verdict, label) in enumerate(zip(verdicts, stored, strict=True)):
            # `prepare` could only guess how to read the digits of an unnamed language.
            text = (verdict.label.language != label.language and label.written) or label.text
            try:
                texts = [each[index] for each in opinions]
                words = split_words(label.text) if is_test else self._words(verdict, text, texts)
            except (Rejected, UserError) as reason:
                verdict.dropped, words = str(reason).partition(":")[0], []
            transcripts.append(words)
        found = self.aligners(clips, transcripts)
        for verdict, words, timing in zip(verdicts, transcripts, found, strict=True):
            try:
                if words:
                    self._time(verdict, words, timing, is_test)
            except (Rejected, Unaligned) as reason:
                verdict.dropped = "" if is_test else str(reason)
        return verdicts

    def _with_language(self, label: Label) -> Label:
        return replace(label, language=label.language or self.language)

    def _words(self, verdict: LabelOutcome, text: str, texts: Sequence[str | None]) -> list[str]:
        label = verdict.label
        if label.words == () or marks_no_speech(text):
            verdict.label = replace(label, words=(), untimed_text="", guessed=())
            return []
        words = split_words(spaced(said := spoken(text, label.language)))
        if not label.written and differs(text, said):
            verdict.label = replace(label, written=text)
        for source, heard in zip(self.hypotheses, texts, strict=True):
            if heard is None:
                raise Rejected(f"{source.name.replace(':', '')} has no hypothesis for it")
        if texts:
            others = (split_words(spaced(spoken(str(heard), label.language))) for heard in texts)
            words, verdict.disputed = vote(words, *others)
            self.filters.check_vote(verdict.disputed)
            if differs(said, " ".join(words)):
                verdict.label = replace(label, written="")
        if not words:
            raise Rejected("no transcript")
        return words

    def _time(
        self, verdict: LabelOutcome, words: list[str], timing: Timing | Unaligned, is_test: bool
    ) -> None:
        label = verdict.label
        if isinstance(timing, UnknownLanguage):
            verdict.unjudged = True
            if not label.words:
                verdict.label = replace(label, untimed_text=" ".join(words))
                return
            timing = transferred(label.words, words, label.guessed)
        if isinstance(timing, Mismatch):
            verdict.score = timing.timing.score
            timing = timing.timing if is_test else timing
        if isinstance(timing, Unaligned):
            raise timing
        verdict.label, verdict.score = label.timed(words, timing), timing.score
        if not is_test:
            self.filters.check_blocks(verdict.label)


def fit_error_models(
    timers: Sequence[LabelSource], reference: DataSet
) -> dict[str, TimingErrorModel]:
    """Against the word times of a data set's `validation` split, or else of `train`."""
    split = reference["validation" if "validation" in reference.splits else "train"]
    timed = np.flatnonzero(split.index["words"] > 0)
    chosen = sorted(np.random.default_rng(0).permutation(timed)[:_REFERENCE_UTTERANCES].tolist())
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {source.name: [] for source in timers}
    for group in in_groups(chosen, lambda index: split.labels[index].seconds, GROUP_SECONDS):
        clips = Clips(split.read_labels(group), [split.audio(index) for index in group])
        true = [label.words or () for label in clips.labels]
        transcripts = [[word.text for word in words] for words in true]
        for source in timers:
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
