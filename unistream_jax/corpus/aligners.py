"""Times transcripts by one or more sources, and tells the wrong ones by their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unistream_jax.corpus.label_sources import Clips, LabelSource, Transcripts
from unistream_jax.data.labels import Label
from unistream_jax.labels.merge import TimingErrorModel, merge
from unistream_jax.labels.timing import Timing, Unaligned, UnknownLanguage
from unistream_jax.text.languages import base_language, guess_language

# Where an English model hears another language this well, its timestamps are good too.
_FOREIGN_MIN_SCORE = 0.75


class Mismatch(Unaligned):
    """No source that can judge the transcript hears it in the audio."""

    def __init__(self, timing: Timing) -> None:
        super().__init__("its transcript does not match its audio, by the alignment score")
        self.timing = timing


@dataclass
class Aligners:
    sources: Sequence[LabelSource]
    trusts: Mapping[str, TimingErrorModel] = field(default_factory=dict)
    min_score: float | None = None  # By default, each source's own.

    def __call__(self, clips: Clips, transcripts: Transcripts) -> list[Timing | Unaligned]:
        found = [source.times(clips, transcripts) for source in self.sources]
        results: list[Timing | Unaligned] = []
        for label, words, *own in zip(clips.labels, transcripts, *found, strict=True):
            try:
                results.append(self._merged(label, words, own))
            except Unaligned as reason:
                results.append(reason)
        return results

    def _merged(
        self, label: Label, words: Sequence[str], found: Sequence[Timing | Unaligned]
    ) -> Timing:
        # A low score from an English model says nothing about a transcript in another language.
        able = [
            (source, result)
            for source, result in zip(self.sources, found, strict=True)
            if not source.english_only
            or self._passes(result, _FOREIGN_MIN_SCORE)
            or not _is_foreign(label, words)
        ]
        usable = [(source, result) for source, result in able if isinstance(result, Timing)]
        if not usable:
            raise next((x for _, x in able if isinstance(x, Unaligned)), UnknownLanguage())
        trusts = [self.trusts.get(source.name, source.trust) for source, _ in usable]
        timing = merge([timing for _, timing in usable], trusts, label.seconds)
        if timing.score is not None and not any(self._passes(t, s.min_score) for s, t in usable):
            raise Mismatch(timing)
        return timing

    def _passes(self, result: Timing | Unaligned, default: float) -> bool:
        least = default if self.min_score is None else self.min_score
        return isinstance(result, Timing) and result.score is not None and result.score >= least


def _is_foreign(label: Label, words: Sequence[str]) -> bool:
    language = base_language(label.language) or guess_language(" ".join(words))
    return language not in ("", "en")
