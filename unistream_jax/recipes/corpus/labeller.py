"""Votes on each transcript, times its words, and decides whether to keep the utterance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unistream_jax.batching import in_groups
from unistream_jax.data.filters import Filters
from unistream_jax.data.labels import Label
from unistream_jax.data.sequence import Rejected
from unistream_jax.data.shards import DataSet
from unistream_jax.errors import UserError
from unistream_jax.labels.merge import Trust, merge
from unistream_jax.labels.timing import Timing, Unaligned
from unistream_jax.labels.vote import vote
from unistream_jax.recipes.corpus.evidence import GROUP_SECONDS, Clips, Evidence
from unistream_jax.text.spoken_form import spoken_words
from unistream_jax.text.words import split_words

_REFERENCE_UTTERANCES, _LEAST_REFERENCE_WORDS = 200, 20


@dataclass
class Verdict:
    label: Label
    dropped: str = ""  # The reason.
    disputed: float | None = None
    score: float | None = None


@dataclass
class Labeller:
    hypotheses: Sequence[Evidence]
    timers: Sequence[Evidence]
    trusts: Mapping[str, Trust]
    filters: Filters

    def __call__(self, clips: Clips, is_test: bool) -> list[Verdict]:
        """A test set is only timed: votes and filters would flatter the scores on it."""
        verdicts = [Verdict(label) for label in clips.labels]
        opinions = [source.texts(clips) for source in self.hypotheses if not is_test]
        transcripts: list[list[str]] = []
        for index, verdict in enumerate(verdicts):
            try:
                texts = [each[index] for each in opinions]
                words = split_words(verdict.label.text) if is_test else self._words(verdict, texts)
            except (Rejected, UserError) as reason:
                verdict.dropped, words = str(reason).partition(":")[0], []
            transcripts.append(words)
        timings = [source.times(clips, transcripts) for source in self.timers]
        for index, (verdict, words) in enumerate(zip(verdicts, transcripts, strict=True)):
            try:
                if words:
                    self._time(verdict, words, [each[index] for each in timings], is_test)
            except (Rejected, Unaligned) as reason:
                verdict.dropped = "" if is_test else str(reason)
        return verdicts

    def _words(self, verdict: Verdict, texts: Sequence[str | None]) -> list[str]:
        label = verdict.label
        words = spoken_words(label.text, label.language)
        if label.words == ():  # Known to hold no speech.
            return []
        for source, text in zip(self.hypotheses, texts, strict=True):
            if text is None:
                raise Rejected(f"{source.name.replace(':', '')} has no hypothesis for it")
        if texts:
            heard = (spoken_words(str(text), label.language) for text in texts)
            words, verdict.disputed = vote(words, *heard)
            self.filters.check_vote(verdict.disputed)
        if not words:
            raise Rejected("no transcript")
        return words

    def _time(
        self, verdict: Verdict, words: list[str], found: Sequence[Timing | Unaligned], is_test: bool
    ) -> None:
        usable = [(t, s) for t, s in zip(found, self.timers, strict=True) if isinstance(t, Timing)]
        if not usable:
            raise Unaligned(str(found[0]))
        trusts = [self.trusts.get(source.name, source.trust) for _, source in usable]
        timing = merge([timing for timing, _ in usable], trusts, verdict.label.seconds)
        verdict.label, verdict.score = verdict.label.timed(words, timing), timing.score
        if not is_test:
            self.filters.check_score(timing.score)
            self.filters.check_blocks(verdict.label)


def fit_trusts(timers: Sequence[Evidence], reference: DataSet) -> dict[str, Trust]:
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
    return {name: Trust.fitted(*np.swapaxes(found, 0, 1)) for name, found in pairs.items()}
