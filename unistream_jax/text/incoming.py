"""The streaming text front end that every TTS model uses."""

import contextlib
import copy
import re
from collections.abc import Callable

from unistream_jax.errors import UnspokenWarning, UserError
from unistream_jax.text.spoken_form import SpokenText
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.words import MAX_WORD_CHARACTERS, spaced

_REFUSALS = (UserError, UnspokenWarning)  # The second is raised where warnings are errors.
Accept = Callable[[list[str]], None]


class IncomingText:
    """Normalizes text that arrives in pieces, and checks its words against the vocabulary.

    A refused piece is dropped whole, with a word that began earlier and goes on in it. Of the
    earlier pieces' other words, only those that cannot be spoken are dropped.
    """

    def __init__(self, tokenizer: TextTokenizer, language: str | None) -> None:
        self._tokenizer, self._language = tokenizer, language
        self._reader = SpokenText(language)
        self._partial = self._dropped = ""

    def feed(self, piece: str, accept: Accept, last: bool = False) -> None:
        """Passes the complete words to `accept`, which takes them all or raises `UserError`."""
        text = self._partial + piece
        partial = "" if last else _partial_word(text)
        try:
            if (complete := text.removesuffix(partial)) or last:
                self._read_or_resume(complete, accept, last)
        except _REFUSALS:
            for word in self._flush(word_goes_on=bool(piece[:1].strip())):
                with contextlib.suppress(UserError):
                    self._pass_on([word], accept)
            raise
        self._partial = partial

    def _read_or_resume(self, text: str, accept: Accept, last: bool) -> None:
        """A corrected piece may still complete the word that the refused one went on with."""
        dropped, self._dropped = self._dropped, ""
        if dropped and text[:1].strip():
            with contextlib.suppress(UserError):
                return self._read(dropped + text, accept, last)
        return self._read(text, accept, last)

    def _read(self, text: str, accept: Accept, last: bool) -> None:
        reader = copy.copy(self._reader)
        self._pass_on(reader.feed(text) + (reader.close() if last else []), accept)
        self._reader = reader

    def _pass_on(self, words: list[str], accept: Accept) -> None:
        self._tokenizer.check_vocabulary(self._tokenizer.spoken_words(words))
        accept(words)

    def _flush(self, word_goes_on: bool) -> list[str]:
        """Returns the whole words that wait from earlier pieces. One may be the refused one."""
        reader, self._reader = self._reader, SpokenText(self._language)
        partial, self._partial = self._partial, ""
        if word_goes_on and self._tokenizer.vocabulary:
            self._dropped = partial
        for rest in [""] if word_goes_on else [partial, ""]:
            with contextlib.suppress(*_REFUSALS):
                return (trial := copy.copy(reader)).feed(rest) + trial.close()
        return []


def _partial_word(text: str) -> str:
    """Returns the final letters, which the next piece may continue. An overlong word is whole."""
    letters = re.split(r"\s", spaced(text[-MAX_WORD_CHARACTERS - 1 :]))[-1]
    return letters if len(letters) <= MAX_WORD_CHARACTERS else ""
