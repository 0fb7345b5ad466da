"""The conventions by which a transcript is scored against its reference."""

import functools
import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jiwer
from rapidfuzz.distance import Levenshtein

from unistream_jax.errors import UserError, import_extra
from unistream_jax.text.languages import base_language, script_language
from unistream_jax.text.words import spaced

EDITS = ("substitutions", "deletions", "insertions")
# Seed-TTS-eval's Chinese marks are those of the `zhon` package.
_SEED_MARKS = re.compile(
    f"[{re.escape(string.punctuation.replace(chr(39), ''))}"
    "\u00b7\u2013\u2014\u2018\u2019\u201b-\u201f"
    "\u2026\u2027\u3000-\u3003\u3008-\u3011\u3014-\u301f\u3030\u303e\u303f\ufe4f\ufe51\ufe54"
    "\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64]"
)


@dataclass(frozen=True)
class Protocol:
    """A text normalizer, and a rule for combining the utterances' word errors.

    Attributes:
        name: The value of `--protocol` that selects it.
        normalizer: A description of `normalize`, for results.
        normalize: Takes a text and its language tag, and returns its words.
        mean_of_utterances: Whether WER is the mean of the utterances' rates, not a corpus's rate.
        skips_empty: Whether an utterance with an empty reference has no errors.
    """

    name: str
    normalizer: str
    normalize: Callable[[str, str], list[str]]
    mean_of_utterances: bool = False
    skips_empty: bool = False

    def errors(self, reference: str, hypothesis: str, language: str = "") -> dict[str, int]:
        """Returns an utterance's counts. Characters include spaces, where the script has them."""
        expected, found = (self.normalize(text, language) for text in (reference, hypothesis))
        found = [] if self.skips_empty and not expected else found
        words = jiwer.process_words(" ".join(expected), " ".join(found))
        space = " " if spaced(reference) == reference else ""
        characters = jiwer.process_characters(space.join(expected), space.join(found))
        edits = {name: getattr(words, name) for name in EDITS}
        return {
            "word_errors": sum(edits.values()),
            **edits,
            "words": len(expected),
            "character_errors": sum(getattr(characters, name) for name in EDITS),
            "characters": len(space.join(expected)),
            "run_on": _trailing_insertions(expected, found),
        }


def _trailing_insertions(expected: Sequence[str], found: Sequence[str]) -> int:
    """Returns the most insertions that a minimal alignment can put after the reference's end."""
    least, count, distance = Levenshtein.distance(expected, found), 0, Levenshtein.distance
    while count < len(found) and distance(expected, found[: -count - 1]) == least - count - 1:
        count += 1
    return count


def _plain(text: str, language: str = "") -> list[str]:
    folded = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    kept = "".join(c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in folded)
    return [word for piece in spaced(kept).split() if (word := piece.strip("'"))]


@functools.cache
def _english() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    return EnglishTextNormalizer(compat="whisper")  # By default it has rules of its own.


@functools.cache
def _simplified() -> Callable[[str], str]:
    return import_extra("opencc", "judges", "Scoring Chinese").OpenCC("t2s").convert


def _whisper(text: str, language: str) -> list[str]:
    # The English normalizer deletes marks that other scripts spell with, such as the dakuten.
    if (base_language(language) or script_language(text)) in ("", "en"):
        return spaced(_english()(text)).split()
    return _plain(_simplified()(text) if language.startswith("zh") else text)


def _seed(text: str, language: str) -> list[str]:
    bare = _SEED_MARKS.sub("", text)
    if language.startswith("zh"):
        return [character for character in _simplified()(bare) if not character.isspace()]
    if base_language(language) != "en":  # The benchmark knows no other language's marks.
        composed = unicodedata.normalize("NFC", bare)
        bare = "".join(c for c in composed if c == "'" or unicodedata.category(c)[0] != "P")
    return spaced(bare.lower()).split()


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("plain", "lower case, no punctuation", _plain),
        Protocol("whisper", "Whisper's English one, or else plain", _whisper, skips_empty=True),
        Protocol("seed-tts", "lower case, punctuation deleted", _seed, mean_of_utterances=True),
    )
}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise UserError(f"no protocol '{name}'; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]
