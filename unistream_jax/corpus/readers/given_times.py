"""Reads and checks the timestamps that a corpus gives, and fills in those that it leaves out."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.corpus.readers.text_files import open_text
from unistream_jax.data.utterance import Utterance, Word
from unistream_jax.errors import UserError, first_line
from unistream_jax.text.words import spaced, split_words, word_key

_LONGEST_RECORDING = 1e7
_LONGEST_GUESSED_WORD = 1.0
_TOLERANCE = 0.25
PAUSES = ("", "<eps>", "<sil>", "sil", "sp", "[sil]", "!sil")
_WORDS = re.compile(r"[\W_]*words?[\W_]*", re.IGNORECASE)
Tier = tuple[str, list[Word]]  # A speaker, who may be unnamed, and their intervals.


@dataclass(frozen=True)
class TimedWord:
    """WhisperX gives no times for a word that it cannot spell, such as a number."""

    word: str
    start: float | None = None
    end: float | None = None


def seconds(value: object) -> float:
    """Parses `h:mm:ss.s`, or a number with a decimal point or comma. It may raise `ValueError`."""
    text = re.sub(r"\s*s$", "", str(value).strip()).replace(",", ".")
    parts = reversed(text.split(":", 2))
    return sum(float(part) * 60**place for place, part in enumerate(parts))


def span(start: float, end: float | None) -> tuple[float, float | None]:
    if not 0 <= start < (_LONGEST_RECORDING if end is None else end) <= _LONGEST_RECORDING:
        raise UserError(f"a segment cannot run from {start} s to {end} s")
    return start, end


def with_given_times(text: str, timed: Sequence[Word]) -> tuple[Word, ...]:
    """Returns the words in the transcript's own spelling, with the given timestamps."""
    timed = [entry for entry in timed if split_words(entry.text)]
    keys, words = [word_key(entry.text) for entry in timed], split_words(text)
    if len(words) != len(keys):  # A script without spaces may be timed by characters.
        words = split_words(spaced(text))
    if [word_key(word) for word in words] != keys:
        raise UserError("'words' does not list the words of 'text'")
    previous_end = 0.0
    for entry in timed:
        if not (0 <= entry.start <= entry.end < math.inf and entry.end >= previous_end):
            raise UserError(f"the times of {entry.text!r} are out of order")
        previous_end = entry.end
    return tuple(Word(w, entry.start, entry.end) for w, entry in zip(words, timed, strict=True))


def timed_words(
    text: str, given: Sequence[TimedWord], segment: tuple[float, float | None] | None
) -> tuple[tuple[Word, ...] | None, tuple[int, ...]]:
    """Returns the words, timed from the segment's start, and the indices of interpolated ones."""
    given = [entry for entry in given if split_words(entry.word)]
    known = {
        index: Word(entry.word, entry.start, entry.end)
        for index, entry in enumerate(given)
        if entry.start is not None and entry.end is not None
    }
    if not known:
        return None, ()
    if segment and _on_recording_clock([*known.values()], *segment):
        known = {index: _earlier(word, segment[0]) for index, word in known.items()}
    words: list[Word] = []
    for is_known, group in itertools.groupby(range(len(given)), known.__contains__):
        indices = list(group)
        if is_known:
            words += [known[index] for index in indices]
            continue
        following = known.get(indices[-1] + 1)
        end = following.start if following else words[-1].end  # `fitted` finds the last one's.
        start = words[-1].end if words else max(0.0, end - _LONGEST_GUESSED_WORD * len(indices))
        words += _spread([given[index].word for index in indices], start, end)
    guessed = tuple(index for index in range(len(given)) if index not in known)
    return with_given_times(text, words), guessed


def _on_recording_clock(words: Sequence[Word], start: float, end: float | None) -> bool:
    """Tools differ in whether a segment's timestamps count from its start or the recording's."""
    if end is not None and words[-1].end > end - start + _TOLERANCE:
        return True
    return words[0].start >= start - 1e-3


def _earlier(word: Word, shift: float) -> Word:
    return Word(word.text, *(max(round(time - shift, 6), 0.0) for time in (word.start, word.end)))


def _spread(texts: Sequence[str], start: float, end: float) -> list[Word]:
    step = max(end - start, 0) / len(texts)
    return [Word(text, start + n * step, start + (n + 1) * step) for n, text in enumerate(texts)]


def fitted(item: Utterance, samples: Samples) -> tuple[Utterance, Samples]:
    """Applies what depends on the audio's length: a `duration`, and untimed last words."""
    # A smaller difference comes from rounding, and cutting it off could lose a word.
    if item.duration and 0 < item.duration <= len(samples) / SAMPLE_RATE - 0.999:
        samples = samples[: round(item.duration * SAMPLE_RATE)]
    if item.words and item.guessed[-1:] == (len(item.words) - 1,):
        first = max(set(range(len(item.words))) - set(item.guessed)) + 1
        start, last = item.words[first].start, [word.text for word in item.words[first:]]
        end = min(len(samples) / SAMPLE_RATE, start + _LONGEST_GUESSED_WORD * len(last))
        item = replace(item, words=(*item.words[:first], *_spread(last, start, end)))
    return item, samples


def read_tiers(path: Path) -> tuple[list[Tier], bool]:
    """Returns a Praat TextGrid's word tiers and True, or else its non-phone tiers and False."""
    from praatio.utilities import textgrid_io

    with open_text(path) as file:
        content = file.read() + "\n"  # Without one, the parser drops the last interval.
    if "\ufffd" in content:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8")
    try:
        tiers = [
            (tier["name"], [Word(x.strip(), float(a), float(b)) for a, b, x in tier["entries"]])
            for tier in textgrid_io.parseTextgridStr(content, False)["tiers"]
            if tier["class"] == "IntervalTier"
        ]
    except Exception as error:  # The parser raises whatever it runs into.
        raise UserError(f"{path}: is no valid TextGrid ({first_line(error)})") from None
    of_words = [(_WORDS.sub("", name), found) for name, found in tiers if _WORDS.search(name)]
    if not (chosen := of_words or [tier for tier in tiers if "phone" not in tier[0].lower()]):
        raise UserError(f"{path}: has no tier of words")
    return [
        (name.strip().lower(), [word for word in found if word.text.lower() not in PAUSES])
        for name, found in chosen
    ], bool(of_words)
