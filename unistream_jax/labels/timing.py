"""One source's timestamps for the words of a transcript."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from unistream_jax.data.labels import Label
from unistream_jax.data.utterance import Word
from unistream_jax.text.words import word_key


class Unaligned(Exception):
    """A source has no timestamps for an utterance. The message is the reason."""


class UnknownLanguage(Unaligned):
    """A source can neither time nor score a transcript, since it does not know the language."""


@dataclass(frozen=True)
class Timing:
    """The timestamps of a transcript's words.

    Attributes:
        times: Each word's start and end, in seconds.
        guessed: Whether each word's timestamps are interpolated.
        score: How well the text fits the audio, from 0 to 1, if the source can tell.
    """

    times: Float[np.ndarray, "words 2"]
    guessed: Bool[np.ndarray, " words"]
    score: float | None = None

    def applied(self, label: Label, texts: Sequence[str]) -> Label:
        """Returns the label with these words and their timestamps."""
        rounded, guessed = self.times.round(3).tolist(), self.guessed.nonzero()[0].tolist()
        words = tuple(Word(text, *times) for text, times in zip(texts, rounded, strict=True))
        return replace(label, words=words, untimed_text="", guessed=tuple(guessed))


def matches(one: Sequence[str], other: Sequence[str]) -> dict[int, int]:
    """Maps each item of `one` that a minimal alignment finds in `other` to its place there."""
    from rapidfuzz.distance import Levenshtein  # Late: models and benchmarks run without it.

    blocks = Levenshtein.editops(one, other).as_matching_blocks()
    return {block.a + n: block.b + n for block in blocks for n in range(block.size)}


def transferred(timed: Sequence[Word], words: Sequence[str], unsure: Sequence[int] = ()) -> Timing:
    """Transfers another transcript's timestamps. Words that it lacks share the gap left."""
    found = matches([*map(word_key, words)], [word_key(word.text) for word in timed])
    if min(len(words), len(timed)) > 2 + 3 * len(found):
        raise Unaligned("its timestamps are for other words")
    times, guessed = np.zeros((len(words), 2)), np.ones(len(words), bool)
    first, unmatched = 0, 0
    for place, match in [*found.items(), (len(words), len(timed))]:
        if place > first:
            between = timed[unmatched:match]
            start = between[0].start if between else timed[max(match - 1, 0)].end * bool(match)
            end = (
                between[-1].end if between else timed[match].start if match < len(timed) else start
            )
            edges = np.cumsum([0, *(len(word_key(word)) for word in words[first:place])])
            edges = start + max(end - start, 0) * edges / edges[-1]
            times[first:place] = np.column_stack([edges[:-1], edges[1:]])
        if place < len(words):
            times[place], guessed[place] = (timed[match].start, timed[match].end), match in unsure
        first, unmatched = place + 1, match + 1
    return Timing(times, guessed)
