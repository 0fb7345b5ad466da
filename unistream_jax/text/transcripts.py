"""Cleans transcripts of non-speech tags, and of text that is all in capitals."""

import re
from collections.abc import Sequence

_SOUNDS = (
    r"(?:(?:vocalized|background|non-?speech)[-_ ])?(?:noise|music)(?:\splaying)?"
    r"|laugh(?:s|ter|ing)?|clears\sthroat"
    r"|chuckles?|giggles?|applause|cough(?:s|ing)?|sigh(?:s|ing)?|breath(?:s|ing)?|sneezes?|sniffs?"
    r"|(?:lip[-_ ]?)?smack|sil(?:ence)?|static|blank_audio|no[-_ ]?speech"
)
_UNKNOWN_WORDS = "unk|inaudible|unintelligible|crosstalk"
_NAMED = rf"\s*(?:{_SOUNDS}|{_UNKNOWN_WORDS})\s*"
# These are safe to remove from any text, since no writer means them to be read out.
KNOWN_TAG = re.compile(rf"\[{_NAMED}\](?!\()|<{_NAMED}>|\{{{_NAMED}\}}", re.IGNORECASE)
_TAG = re.compile(
    rf"\({_NAMED}\)|\*{_NAMED}\*|\+\+\w+\+\+|[\u266a\u266b]"
    r"|\[[^\W\d][^\[\]]{0,39}\](?!\()|\{[^\W\d][^{}]{0,39}\}|<[^\s<>]{1,40}>|\u3010\w{1,10}\u3011"
    rf"|{KNOWN_TAG.pattern}",
    re.IGNORECASE,
)
_SOUND = re.compile(rf"[\W_]*(?:{_SOUNDS})?[\W_]*", re.IGNORECASE)
_LAUGHED_WORD = re.compile(r"\[laughter-([^\s\[\]]+)\]", re.IGNORECASE)  # As in Switchboard.


def without_tags(transcript: str) -> str:
    """Removes every short note in square, curly or angle brackets. Line breaks stay."""
    text = _LAUGHED_WORD.sub(r"\1", transcript)
    return _TAG.sub(lambda tag: " " + "\n" * tag[0].count("\n"), text)


def marks_no_speech(transcript: str) -> bool:
    """Returns whether it holds only tags of sounds. `<unk>` and its like stand for speech."""
    tags = _TAG.findall(transcript)
    has_words = any(map(str.isalnum, without_tags(transcript)))
    return bool(tags) and not has_words and all(map(_SOUND.fullmatch, tags))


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
