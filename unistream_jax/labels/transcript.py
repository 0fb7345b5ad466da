"""Normalises a transcript for training: without tags, in normal case and in spoken form."""

import itertools
import unicodedata
from collections.abc import Collection, Sequence

from unistream_jax.data.utterance import Word
from unistream_jax.text.languages import guess_language
from unistream_jax.text.spoken_form import spoken_form, spoken_phrases
from unistream_jax.text.transcripts import normal_case, without_tags
from unistream_jax.text.words import split_words, word_key, written_words

_Marked = tuple[Word, bool]  # With whether its times are guessed.
TimedWords = tuple[tuple[Word, ...], tuple[int, ...]]  # With the indices of the guessed ones.


def cleaned(text: str) -> str:
    """Returns the text without tags and in normal case, but with its digits."""
    return " ".join(normal_case(split_words(without_tags(unicodedata.normalize("NFC", text)))))


def spoken(text: str, language: str) -> str:
    text = cleaned(text)
    said = spoken_form(text, language, warns=False)
    if not language and differs(text, said) and (language := guess_language(text)):
        said = spoken_form(text, language, warns=False)
    return " ".join(split_words(said))


def differs(one: str, other: str) -> bool:
    """Returns whether two texts differ in more than case, punctuation and spaces."""
    return one != other and word_key(one) != word_key(other)


def cleaned_words(words: Sequence[Word], guessed: Collection[int] = ()) -> TimedWords:
    lines = without_tags("\n".join(" ".join(word.text.split()) for word in words)).split("\n")
    kept = {n: text for n, line in enumerate(lines) if (text := " ".join(split_words(line)))}
    texts = zip(kept, normal_case([*kept.values()]), strict=True)
    return _gathered(
        [(Word(text, words[n].start, words[n].end), n in guessed) for n, text in texts]
    )


def spoken_timed(words: Sequence[Word], guessed: Collection[int], language: str) -> TimedWords:
    """Returns the spoken form. Words that spell out one word share its time, as guesses."""
    words, guessed = cleaned_words(words, guessed)
    written = [
        part
        for n, word in enumerate(words)
        for part in _sharing(written_words(word.text), [(word, n in guessed)])
    ]
    text = " ".join(word.text for word, _ in written)
    if not language and differs(text, spoken_form(text, warns=False)):
        language = guess_language(text)
    said: list[_Marked] = []
    for phrase in spoken_phrases(text, language):
        sources = written[phrase.places.start : phrase.places.stop]
        said += _sharing(split_words(" ".join(phrase.words)), sources)
    return _gathered(said)


def _sharing(texts: list[str], sources: list[_Marked]) -> list[_Marked]:
    """Shares out a span by word length. An unchanged word, as in "3 years", keeps its own."""
    if not texts or (len(texts) == 1 == len(sources)):
        word, guessed = sources[0]
        return [(Word(text, word.start, word.end), guessed) for text in texts]
    if min(len(texts), len(sources)) > 1 and texts[-1] == sources[-1][0].text:
        return [*_sharing(texts[:-1], sources[:-1]), sources[-1]]
    start, end = sources[0][0].start, sources[-1][0].end
    sizes = [0, *itertools.accumulate(len(word_key(text)) for text in texts)]
    edges = itertools.pairwise(start + (end - start) * size / sizes[-1] for size in sizes)
    return [(Word(text, *times), True) for text, times in zip(texts, edges, strict=True)]


def _gathered(marked: Sequence[_Marked]) -> TimedWords:
    guessed = tuple(n for n, (_, is_guess) in enumerate(marked) if is_guess)
    return tuple(word for word, _ in marked), guessed
