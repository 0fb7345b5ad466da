"""Puts transcripts that are all in capitals, as LibriSpeech's are, into normal case."""

import re
from collections.abc import Sequence

_CAPITALISED = re.compile(
    r"(?:^|[.!?]\W* )\W*\w"  # A sentence's first letter.
    r"|(?<![\w'\u2019-])i(?![\w-])"
    r"|(?<!\S)(?:[a-z] )*[b-df-hj-np-tv-xz](?: [a-z])*(?![\w'\u2019-])"  # Spelled letters.
)


def normal_case(words: Sequence[str]) -> list[str]:
    """Puts a transcript in capitals into sentence case, names too. Any other stays as it is."""
    text = " ".join(words)
    if not text.isupper() or not all(c.isupper() for c in text if c.isalpha()):
        return list(words)
    if re.search(r"\d", text) and sum(word[:1].isalpha() for word in words) < 2:
        return list(words)  # A unit or a code, as in "12 GB".
    cased = iter(_CAPITALISED.sub(lambda found: found[0].upper(), text.lower()).split(" "))
    return [" ".join(next(cased) for _ in word.split(" ")) for word in words]
