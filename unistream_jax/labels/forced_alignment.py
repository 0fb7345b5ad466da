"""Word times from a character CTC model's scores."""

import string
import unicodedata
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from unistream_jax.corpora.utterance import Word
from unistream_jax.errors import UserError

# CTC marks a letter with a short spike inside its sound, so a word is wider than its spikes.
_LEAD_SECONDS, _TAIL_SECONDS = 0.03, 0.10
# A letter that stands alone is said by its name.
_NAMES = (
    "a be see dee ee ef gee aitch i jay kay el em en oh pea cue are es tea you vee doubleyou ex "
    "why zee"
)
_LETTER_NAMES = dict(zip(string.ascii_lowercase, _NAMES.split(), strict=True))


def best_path(
    log_probs: Float[np.ndarray, "frames symbols"], targets: Sequence[int], blank: int
) -> Int[np.ndarray, " frames"]:
    """The likeliest CTC path: for each frame an index into `targets`, or -1 for a blank."""
    states = np.full(2 * len(targets) + 1, blank)
    states[1::2] = targets
    skip_cost = np.where(states[2:] != states[:-2], 0.0, -np.inf)
    score = np.full(len(states), -np.inf)
    score[0] = 0.0
    options = np.full((3, len(states)), -np.inf)
    moves = np.empty((len(log_probs), len(states)), np.int8)
    for frame, scores in enumerate(log_probs):
        options[0], options[1, 1:], options[2, 2:] = score, score[:-1], score[:-2] + skip_cost
        moves[frame] = options.argmax(axis=0)
        score = options.max(axis=0) + scores[states]
    state = len(states) - 1 - int(score[-2] > score[-1])
    if score[state] == -np.inf:
        raise UserError("the audio is too short for its transcript")
    path = np.empty(len(log_probs), np.int64)
    for frame in reversed(range(len(log_probs))):
        path[frame] = state // 2 if state % 2 else -1
        state -= int(moves[frame, state])
    return path


def align_words(
    log_probs: Float[np.ndarray, "frames symbols"],
    words: Sequence[str],
    alphabet: Sequence[str],
    blank: int,
    frame_seconds: float,
) -> tuple[Word, ...]:
    """Ordered times for every word. What the alphabet lacks, like a digit, matches any letter."""
    symbols = {symbol.lower(): index for index, symbol in enumerate(alphabet)}
    separator, wildcard = symbols.pop("|"), int(log_probs.shape[1])
    any_letter = np.delete(log_probs, [blank, separator], axis=1).max(axis=1)
    targets: list[int] = []
    owners: list[int] = []
    for index, word in enumerate(words):
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word.lower())))
        letters = _LETTER_NAMES.get(letters, letters)
        spelling = [symbols.get(letter, wildcard) for letter in letters or "?"]
        targets += [*spelling, separator]
        owners += [index] * len(spelling) + [-1]
    if len(targets) - 1 > len(log_probs):
        raise UserError("the audio is too short for its transcript")
    path = best_path(np.column_stack([log_probs, any_letter]), targets[:-1], blank)

    owner = np.array(owners)[path]  # A blank's -1 reads the last separator's -1.
    spikes = np.flatnonzero(owner >= 0)
    every_word = np.arange(len(words))
    first = spikes[np.searchsorted(owner[spikes], every_word)] * frame_seconds
    last = (spikes[np.searchsorted(owner[spikes], every_word, "right") - 1] + 1) * frame_seconds
    shared = np.minimum(1, (first[1:] - last[:-1]) / (_LEAD_SECONDS + _TAIL_SECONDS))
    starts = np.maximum(first - _LEAD_SECONDS * np.append(1, shared), 0)
    ends = np.minimum(last + _TAIL_SECONDS * np.append(shared, 1), len(log_probs) * frame_seconds)
    return tuple(
        Word(word, round(float(start), 3), round(float(end), 3))
        for word, start, end in zip(words, starts, ends, strict=True)
    )
