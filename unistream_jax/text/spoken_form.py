"""Written text as the words that are said. No letter is ever removed."""

import re
import unicodedata
import warnings

from unistream_jax.errors import UnspokenWarning
from unistream_jax.text.words import WordSplitter, spaced, split_words

# Letters beyond the Latin script, which show that a text is not English.
_OTHER_SCRIPT = re.compile(r"(?![\x00-\u024f\u1e00-\u1eff\u2150-\u215f])[^\W\d_]")
_NEEDS_SAYING = re.compile(r"[^a-zA-Z.,;:!?'\"()-]")
_UNIT = re.compile(r"[%$€£₹¥]\W*")
_SCALE = re.compile(r"(thousand|million|billion|trillion)\W*", re.IGNORECASE)
_PRICE = re.compile(r"[$€£₹¥][\d.,]+$")
_EMOJI_GLUE = re.compile("[\ufe0f\u20e3]|(?<!\\w)\u200d")


class SpokenText(WordSplitter):
    """Takes text in any pieces. A number waits for the next word, which may be its unit.

    Without a language, a number is English unless it stands beside another script.
    """

    def __init__(self, language: str | None = None, warns: bool = True) -> None:
        super().__init__()
        self._language, self._warns = (language or "").lower().partition("-")[0], warns
        self._number, self._other_script = "", False

    def feed(self, piece: str) -> list[str]:
        said: list[str] = []
        for word in super().feed(piece):
            held, self._number = self._number, ""
            other_script = bool(_OTHER_SCRIPT.search(word))
            self._other_script |= other_script
            if held and (_UNIT.fullmatch(word) or self._scales(held, word)):
                word = held + word
            elif held:
                said += self._say(held)
            if any(map(str.isalpha, word)):
                self._other_script = other_script
            if word[-1].isdecimal():
                self._number = word
            else:
                said += self._say(word)
        return said

    def close(self) -> list[str]:
        said = self.feed(" ")
        held, self._number = self._number, ""
        return said + self._say(held)

    @property
    def _english(self) -> bool:
        return self._language == "en" or not (self._language or self._other_script)

    def _scales(self, held: str, word: str) -> bool:
        return self._english and bool(_PRICE.search(held) and _SCALE.fullmatch(word))

    def _say(self, word: str) -> list[str]:
        if not _NEEDS_SAYING.search(word):
            return word.split()
        from unistream_jax.text import numbers  # Late: num2words loads every language.

        if self._english:
            said = numbers.in_english(word)
        else:
            said = numbers.in_language(word, self._language)
        kept = "".join(" " if unicodedata.category(c) in ("So", "Sk") else c for c in said)
        if self._warns and kept != said:
            left_out = "".join(a for a, b in zip(said, kept, strict=True) if a != b)
            warnings.warn(f"{left_out!r} has no spoken form, so it is left out", UnspokenWarning, 4)
        if self._warns and re.search(r"[\d%$€£₹¥]", kept):
            message = f"{word!r} cannot be spelled out in this language, so it is read as written"
            warnings.warn(message, UnspokenWarning, 4)
        return split_words(_EMOJI_GLUE.sub("", kept)) or _EMOJI_GLUE.sub("", kept).split()


def spoken_words(text: str, language: str = "") -> list[str]:
    """A whole transcript. Punctuation that stands alone joins its neighbour."""
    reader = SpokenText(language, warns=False)
    return split_words(" ".join(reader.feed(spaced(text)) + reader.close()))
