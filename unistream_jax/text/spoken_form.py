"""Text normalization: from written text to spoken words, for `prepare`, `label` and TTS."""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from unistream_jax.errors import UnspokenWarning, UserError
from unistream_jax.text import english, verbalizers
from unistream_jax.text.languages import base_language, script_language
from unistream_jax.text.transcripts import KNOWN_TAG
from unistream_jax.text.words import UNSPACED, WordSplitter, split_words, written_words

MOST_HELD_WORDS = 8
_NOT_PLAIN = re.compile(r"[^a-zA-Z.,;:!?'\"()-]|^\W*www\.")
_SYMBOL = re.compile(r"[%&@#§]|://|^\W*www\.")
_EMOJI_GLUE = re.compile("[\ufe0f\u20e3]|(?<!\\w)\u200d")
_LOOSE_MARK = re.compile(r"(?<= )-(?=\w)|(?<=\w)-(?= )|\*")
_INVISIBLE = re.compile("[\ufeff\u200b\u00ad]")
# Markdown is removed word by word, since a parser would need to wait for each paragraph's end.
# A line mark opens a heading, a list item, a quotation or a code block, or draws a rule.
_LINE_MARK = re.compile(r"#{1,6}|[-+\u2013\u2022]|>+|[-=_]{3,}|(?:```|~~~)[\w+#-]*|\[[xX]?\]?|\]")
_INLINE = re.compile(
    r"(?<=\])\([^\s()]*(?:\([^\s()]*\))?\)"  # A link's target.
    r"|!(?=\[)|\[\^\w+\]|</?(?:br|b|i|u|p|em|strong|code|sub|sup)/?>"
    r"|^##+$|^[|:]*-{2,}[-|:]+$|^\|(?:-+\|)+$"
    r"|(?<!\d)\*+|\*+(?!\d)|`+|~~|(?<![^\W_])_+|_+(?![^\W_])|\\(?=\W)"
)


class _Written(NamedTuple):
    text: str
    gap: str  # What stands before it: nothing, a space or a line break.
    place: int


class Phrase(NamedTuple):
    """The spoken form of some written words that are read together.

    Attributes:
        words: The spoken words.
        places: The indices of the written words, as `WordSplitter` splits them.
        spaced: Whether white space came before them.
    """

    words: list[str]
    places: range
    spaced: bool


class SpokenText:
    """A streaming normalizer. A number or an abbreviation waits for what may be read with it.

    Without a language, a number is English unless it stands beside another script.
    `copy.copy` gives an independent snapshot.
    """

    def __init__(self, language: str | None = None, warns: bool = True) -> None:
        self._given, self._warns = base_language(language), warns
        self._unfinished, self._gap, self._place = "", "\n", 0
        self._held: tuple[_Written, ...] = ()
        self._previous = self._script = ""

    def feed(self, piece: str) -> list[str]:
        """Takes any piece of text, and returns the spoken words that are now certain."""
        return [word for phrase in self.phrases(piece) for word in phrase.words]

    def close(self) -> list[str]:
        """Ends the text, and returns the remaining words."""
        return [word for phrase in self.phrases("", last=True) for word in phrase.words]

    def phrases(self, piece: str, last: bool = False) -> list[Phrase]:
        """Works like `feed`, but groups the words by the written words that they came from."""
        splitter, said = WordSplitter(), list[Phrase]()
        splitter.unfinished = self._unfinished
        for run in re.findall(r"\s+|\S+", piece + "\n" * last):
            for word in splitter.feed(run):
                said += self._take_marked_up(word)
                self._place += 1
            if run.isspace() and len(f"x{run}x".splitlines()) > 1:
                said += self._release()
                self._gap, self._previous = "\n", ""
            elif run.isspace():
                self._gap = self._gap or " "
        self._unfinished = splitter.unfinished
        return said

    @property
    def _language(self) -> str:
        return self._given or self._script or "en"

    @property
    def _waiting(self) -> str:
        return "".join(" " * bool(word.gap) + word.text for word in self._held).lstrip()

    def _take_marked_up(self, word: str) -> Iterator[Phrase]:
        word = unicodedata.normalize("NFC", _INVISIBLE.sub("", word))
        if self._gap == "\n" and _LINE_MARK.fullmatch(word):
            return
        if not word.isalpha():
            word = _without_markdown(KNOWN_TAG.sub(" ", word))
        if word:
            yield from self._take(_Written(word, self._gap, self._place))
            self._gap = ""

    def _take(self, word: _Written) -> Iterator[Phrase]:
        script = "" if word.text.isascii() else script_language(word.text)
        if script and (script, self._script) != ("zh", "ja"):  # Japanese has Han characters too.
            self._script = script
        if self._held and self._goes_with(word.text):
            self._held += (word,)
        else:
            yield from self._release(word.text)
            # A Latin word or letter within Chinese or Japanese is a name or a unit.
            if not script and word.gap and re.search("[a-zA-Z]{2}", word.text):
                is_within = self._script in ("zh", "ja") and not self._previous.isascii()
                self._script = self._script if is_within else ""
            self._held = (word,)
        if len(self._held) == MOST_HELD_WORDS or not self._may_go_on():
            yield from self._release()

    def _may_go_on(self) -> bool:
        text = self._waiting
        if self._language != "en":
            return verbalizers.may_go_on(text, self._language)
        return english.may_go_on(text) or english.may_be_abbreviation(text)

    def _goes_with(self, word: str) -> bool:
        if english.may_be_abbreviation(text := self._waiting):
            return False
        if self._language != "en":
            return verbalizers.goes_with(text, word, self._language)
        return english.goes_with(text, word)

    def _release(self, following: str = "") -> Iterator[Phrase]:
        if not self._held:
            return
        written, first, last = self._waiting, self._held[0], self._held[-1]
        words = self._say(written, following)
        self._held, self._previous = (), words[-1] if words else ""
        if words:
            yield Phrase(words, range(first.place, last.place + 1), bool(first.gap))

    def _say(self, written: str, following: str) -> list[str]:
        if self._language == "en" and english.may_be_abbreviation(written):
            written = english.expand_abbreviation(self._previous, written, following)
        if not _NOT_PLAIN.search(written) or not _needs_normalizing(written):
            return written.replace("*", "").split()
        if self._language == "en":
            said = english.in_english(written, self._previous, following)
        else:
            said = verbalizers.in_language(written, self._language, self._previous)
        kept = "".join(" " if unicodedata.category(c) in ("So", "Sk") else c for c in said)
        if self._warns and kept != said:
            left_out = "".join(a for a, b in zip(said, kept, strict=True) if a != b)
            warnings.warn(f"{left_out!r} has no spoken form, so it is left out", UnspokenWarning, 2)
        if self._warns and re.search(r"[\d%$€£₹¥]", kept):
            message = (
                f"{written!r} cannot be spelled out in this language, so it is read as written"
            )
            warnings.warn(message, UnspokenWarning, 2)
        words = written_words(_LOOSE_MARK.sub(" ", _EMOJI_GLUE.sub("", kept)))
        return split_words(" ".join(words)) or words


def _without_markdown(word: str) -> str:
    """Removes a word's markup. A table's bars and an identifier's underscores separate words."""
    if word == "*":  # It may mean "times".
        return word
    return " ".join(re.split("[|_]", re.sub(r"[\[\]]", "", _INLINE.sub("", word)))).strip()


def _needs_normalizing(text: str) -> bool:
    if _SYMBOL.search(text):
        return True
    return any(unicodedata.category(c)[0] in "NS" or c in "\ufe0f\u20e3" for c in text)


def spoken_phrases(text: str, language: str | None = None, warns: bool = False) -> list[Phrase]:
    """Returns the phrases of a whole text."""
    return SpokenText(language, warns).phrases(text, last=True)


def spoken_words(text: str, language: str | None = None) -> list[str]:
    """Returns a transcript's spoken words. Punctuation that stands alone joins its neighbour."""
    phrases = spoken_phrases(text, language)
    return split_words(" ".join(word for phrase in phrases for word in phrase.words))


def spoken_form(text: str, language: str | None = None, warns: bool = True) -> str:
    """Returns a text as it is spoken: with numbers, symbols and abbreviations spelled out.

    Args:
        text: Any text. Markdown is removed, and a script without spaces gets none.
        language: Its language tag. Without one, a number is read in English unless it stands
            beside another script.
        warns: Whether to issue an `UnspokenWarning` for what cannot be spelled out.
    """
    if not isinstance(text, str):
        raise UserError(f"the text must be a string, not {type(text).__name__}")
    parts: list[str] = []
    for phrase in spoken_phrases(text, language, warns):
        for number, word in enumerate(phrase.words):
            unspaced = bool(parts and UNSPACED.search(parts[-1] + word))
            glued = unspaced and (number > 0 or not phrase.spaced)
            parts.append(word if glued or not parts else f" {word}")
    return "".join(parts)
