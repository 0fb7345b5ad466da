"""Checks the times that a manifest gives."""

import math
from collections.abc import Sequence

from unistream_jax.corpora.utterance import Word
from unistream_jax.errors import UserError
from unistream_jax.text.words import split_words, word_key

_LONGEST_RECORDING = 1e7


def with_given_times(text: str, timed: Sequence[Word]) -> tuple[Word, ...]:
    """The transcript's own spelling with the given times."""
    words = split_words(text)
    timed = [entry for entry in timed if split_words(entry.text)]
    if [word_key(word) for word in words] != [word_key(entry.text) for entry in timed]:
        raise UserError("'words' does not list the words of 'text'")
    previous_end = 0.0
    for entry in timed:
        if not (0 <= entry.start <= entry.end < math.inf and entry.end >= previous_end):
            raise UserError(f"the times of {entry.text!r} are out of order")
        previous_end = entry.end
    return tuple(Word(w, entry.start, entry.end) for w, entry in zip(words, timed, strict=True))


def span(start: float, end: float | None) -> tuple[float, float | None]:
    if not 0 <= start < (_LONGEST_RECORDING if end is None else end) <= _LONGEST_RECORDING:
        raise UserError(f"a segment cannot run from {start} s to {end} s")
    return start, end
