"""One source's times for the words of a transcript."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from unistream_jax.data.utterance import Word
from unistream_jax.text.words import word_key


class Unaligned(Exception):
    """A source has no times for an utterance. The message is the reason."""


class UnknownLanguage(Unaligned):
    """It can tell neither when the words are said nor whether they are the right ones."""


@dataclass(frozen=True)
class Timing:
    times: Float[np.ndarray, "words 2"]  # Starts and ends, in seconds.
    guessed: Bool[np.ndarray, " words"]
    score: float | None = None  # 0..1, from a source that can tell how well the text fits.

    def words(self, texts: Sequence[str]) -> tuple[Word, ...]:
        rounded = self.times.round(3).tolist()
        return tuple(Word(text, *times) for text, times in zip(texts, rounded, strict=True))


def matches(one: Sequence[str], other: Sequence[str]) -> dict[int, int]:
    """For each item of `one` that a minimal alignment finds in `other`, its place there."""
    from rapidfuzz.distance import Levenshtein  # Late: models and benchmarks run without it.

    blocks = Levenshtein.editops(one, other).as_matching_blocks()
    return {block.a + n: block.b + n for block in blocks for n in range(block.size)}


def transferred(timed: Sequence[Word], words: Sequence[str], unsure: Sequence[int] = ()) -> Timing:
    """Times of another transcript of the same speech. Words that it lacks share the gap left."""
    found = matches([*map(word_key, words)], [word_key(word.text) for word in timed])
    if min(len(words), len(timed)) > 2 + 3 * len(found):
        raise Unaligned("its times are for other words")
    times, guessed = np.zeros((len(words), 2)), np.ones(len(words), bool)
    first, theirs = 0, 0
    for ours, match in [*found.items(), (len(words), len(timed))]:
        if ours > first:
            between = timed[theirs:match]
            start = between[0].start if between else timed[max(match - 1, 0)].end * bool(match)
            end = (
                between[-1].end if between else timed[match].start if match < len(timed) else start
            )
            edges = np.cumsum([0, *(len(word_key(word)) for word in words[first:ours])])
            edges = start + max(end - start, 0) * edges / edges[-1]
            times[first:ours] = np.column_stack([edges[:-1], edges[1:]])
        if ours < len(words):
            times[ours], guessed[ours] = (timed[match].start, timed[match].end), match in unsure
        first, theirs = ours + 1, match + 1
    return Timing(times, guessed)
