"""Splits text that arrives in arbitrary pieces into whole words."""

import re

from unistream_jax.errors import UserError

MAX_WORD_CHARACTERS = 200
_UNDECODED = re.compile(r"[\ud800-\udfff]")  # How Python passes on a stray byte in an argument.


class WordSplitter:
    """A word is complete once white space follows it, or the text ends."""

    def __init__(self) -> None:
        self.unfinished = ""

    def feed(self, piece: str) -> list[str]:
        if _UNDECODED.search(piece):
            raise UserError("the text is not valid UTF-8")
        text = self.unfinished + piece
        words = text.split()
        for word in words:
            if len(word) > MAX_WORD_CHARACTERS:
                raise UserError(
                    f"a word is longer than {MAX_WORD_CHARACTERS} characters: {word[:20]}..."
                )
        self.unfinished = words.pop() if words and not text[-1].isspace() else ""
        return words

    def close(self) -> list[str]:
        return self.feed(" ")
