"""Language tags, and the identification of a text's language."""

import functools
import re
import unicodedata
from typing import Any

# The key is the first word of a letter's Unicode name. Other scripts serve several languages.
_SCRIPTS = {
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "HALFWIDTH": "ja",
    "CJK": "zh",
    "HANGUL": "ko",
    "THAI": "th",
    "ETHIOPIC": "am",
    "TELUGU": "te",
    "KANNADA": "kn",
    "BENGALI": "bn",
    "HEBREW": "he",
}
UNDETERMINED = "und"
_NOT_LATIN = re.compile(r"(?![\x00-\u02ff\u1e00-\u1eff\u2070-\u218f\uff21-\uff5a])[^\W\d_]")
_GREEK_SYMBOL = re.compile("(?<![\u0370-\u03ff])[\u0370-\u03ff](?![\u0370-\u03ff])")
_SAMPLE_CHARACTERS = 5000
# Among all that the identifier knows, a short English text often resembles some rare language.
_CANDIDATES = (
    "ar bg cs da de el en es fa fi fr hi hu id it nl no pl pt ro ru sk sr sv ta tr uk ur vi"
)
_LEAST_WORDS = 3
_OVER_ENGLISH, _OVER_SECOND = 15, 2  # Log odds.


def base_language(tag: str | None) -> str:
    """Returns `de` for `de-AT` or `de_AT`."""
    return re.split("[-_]", (tag or "").strip().lower())[0]


def script_language(text: str) -> str:
    """Returns the script's language: "" for Latin, and `UNDETERMINED` for another shared script."""
    letters = _NOT_LATIN.findall(_GREEK_SYMBOL.sub("", text))
    scripts = {unicodedata.name(letter, "").partition(" ")[0] for letter in letters}
    found = (language for script, language in _SCRIPTS.items() if script in scripts)
    return next(found, UNDETERMINED if scripts else "")


def guess_language(text: str) -> str:
    """Returns a text's language, or "" if it may well be English or is too short to tell."""
    text = text[:_SAMPLE_CHARACTERS]
    words = [word for word in re.findall(r"[^\W\d_]+", text) if len(word) > 1]
    foreign = len(_NOT_LATIN.findall(text)) * 4 > sum(map(len, words))
    if foreign and (language := script_language(text)) not in ("", UNDETERMINED):
        return language
    if len(distinct := dict.fromkeys(map(str.lower, words))) < _LEAST_WORDS:
        return ""
    ranked = _identifier().rank(" ".join(distinct))  # Repeats would add false confidence.
    (language, best), (_, second) = ranked[:2]
    is_sure = best - dict(ranked)["en"] >= _OVER_ENGLISH and best - second >= _OVER_SECOND
    return language if is_sure else ""


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # Late: it takes a second.

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(_CANDIDATES.split())
    return identifier
