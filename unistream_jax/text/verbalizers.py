"""Spells out numbers with two libraries: wetext's finite-state grammars, and num2words.

The grammars cover English, Chinese and Japanese. `english.py` has the further rules for English.
"""

import functools
import re
import threading
import unicodedata

from unistream_jax.text.words import UNSPACED

WITH_GRAMMAR = ("zh", "ja")
_MOST_DIGITS = 12  # A longer number is a code, and is read digit by digit.
_DECIMAL_POINT = ("am", "ar", "bn", "fa", "he", "kn", "ko", "te", "th")  # Others have a comma.
_CODES = {"kk": "kz", "nb": "no", "nn": "no"}
# These are the word between a range's ends, and those for %, € and $.
_WORDS = {
    "de": ("bis", "Prozent", "Euro", "Dollar"),
    "es": ("a", "por ciento", "euros", "dólares"),
    "fr": ("à", "pour cent", "euros", "dollars"),
    "it": ("a", "per cento", "euro", "dollari"),
    "nl": ("tot", "procent", "euro", "dollar"),
    "pt": ("a", "por cento", "euros", "dólares"),
}
# For these, num2words has no word for the minus sign and the decimal mark, or a wrong one.
_MARKS = {
    "es": ("menos", "coma"),
    "id": ("minus", "koma"),
    "it": ("meno", "virgola"),
    "ru": ("минус", "запятая"),
    "vi": ("âm", "phẩy"),
}
_FOLLOWING_CHARACTERS = 2  # A Chinese unit, such as that for "kilometre", has up to two.
_LOCK = threading.Lock()  # Neither library is thread-safe.


@functools.lru_cache(1 << 14)
def read_by_grammar(text: str, language: str) -> str:
    """Returns the grammar's reading of a text, or the text itself if it has none."""
    if re.search(r'["\\\x00-\x1f]', text):  # Its parser never returns from an unmatched quote.
        return text
    with _LOCK:
        import wetext  # Late: it loads all of its grammars.

        try:
            return wetext.normalize(text, lang=language, operator="tn") or text
        except (AssertionError, RuntimeError):
            return text


def may_go_on(written: str, language: str) -> bool:
    """Returns whether the next word may change how this text is read."""
    if language in WITH_GRAMMAR:
        return bool(
            re.search(rf"\d(?: ?\w){{0,{_FOLLOWING_CHARACTERS - 1}}}$|\d ?[\uff0e\uff1a]$", written)
        )
    return written[-1].isdecimal()


def goes_with(written: str, word: str, language: str) -> bool:
    """Returns whether `word` is read together with the text before it."""
    if language in WITH_GRAMMAR and not (written[-1].isdecimal() and word[0].isdecimal()):
        return bool(UNSPACED.match(word) or re.match(r"\d|[%°℃]|[a-z]{1,3}\W*$", word))
    return bool(re.search(r"(?<![\d.,])\d{1,3}\n\d{3}(?!\d)|\d\n[%€$]\W*$", f"{written}\n{word}"))


def in_language(written: str, language: str, previous: str = "") -> str:
    """Spells out the numbers that it can, in any language but English. `previous` is context."""
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), written)
    text = re.sub("[\u2013\u2212](?=\\d)", "-", text)
    if language in WITH_GRAMMAR:
        return _chinese_or_japanese(text, language, previous)
    from num2words import CONVERTER_CLASSES  # Late: it loads every language.

    if (language := _CODES.get(language, language)) not in CONVERTER_CLASSES:
        return written
    converter = CONVERTER_CLASSES[language]
    own = (getattr(converter, name, None) for name in ("negword", "pointword"))
    minus, point = _MARKS.get(language) or (
        word if isinstance(word, str) and "(" not in word else mark
        for word, mark in zip(own, "-,", strict=True)
    )
    to, *units = _WORDS.get(language, (",", "%", "€", "$"))
    group = "[ ,]" if language in _DECIMAL_POINT else "[ .'\u2019]"
    text = re.sub(rf"(?<![\d.,])[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?!\d)", _ungrouped, text)
    text = re.sub(r"([€$])(\d(?:[\d.,]*\d)?)", r"\2\1", text)
    text = re.sub(r"(?<![\d.,-])(\d+)-(\d+)(?![\d-])", rf"\1 {to} \2", text)
    text = re.sub(r"(?<![\w-])-(?=\d)", f"{minus} ", text)
    text = re.sub(
        r"(?<![\d.,])(\d+)[.,](\d+)(?![.,]?\d)", lambda x: f"{x[1]} {point} {' '.join(x[2])}", text
    )
    text = re.sub(r"(?<=\d)[-.,:/]0?(?=\d)|(?<!\d)0(?=\d[-.:/]\d)", " ", text)
    text = re.sub("[%€$]", lambda sign: f" {units['%€$'.index(sign[0])]}", text)
    return re.sub(r"\d+", lambda number: _whole_number(number[0], language), text)


def _ungrouped(number: re.Match[str]) -> str:
    return re.sub(r"\D", "", number[0])


def _chinese_or_japanese(text: str, language: str, previous: str) -> str:
    text = re.sub(r"(?<![\d.])\d{1,3}(?:[, ]\d{3})+(?!\d)", _ungrouped, text).replace(" ", "")
    text = re.sub(
        "[\uff05\uff0e\uff1a](?<=\\d.)", lambda x: unicodedata.normalize("NFKC", x[0]), text
    )
    to = "到" if language == "zh" else "から"
    text = re.sub(r"(?<![\d-])(\d{1,4})[-~\uff5e](\d{1,4})(?![\d-])", rf"\1{to}\2", text)
    text = re.sub(rf"(\d+){to}(\d+)%", rf"\1%{to}\2%", text)
    said = "".join(
        read_by_grammar(part, language) if re.search(r"\d", part) else part
        for part in re.split(r'(["\\])', text)
    )
    said = re.sub(r"\d", lambda digit: read_by_grammar(digit[0], language), said)
    return re.sub("^两(?![百千万])", "二", said) if previous == "第" else said


def _whole_number(digits: str, language: str) -> str:
    if len(digits) == 1 or (len(digits) <= _MOST_DIGITS and digits[0] != "0"):
        try:
            return _amharic(int(digits)) if language == "am" else _cardinal(int(digits), language)
        except Exception:  # Each language has its own limits, and its own way to fail past them.
            if len(digits) == 1:
                return digits
    return " ".join(_whole_number(digit, language) for digit in digits)


def _cardinal(number: int, language: str) -> str:
    from num2words import num2words

    with _LOCK:
        return num2words(number, lang=language).strip()


def _amharic(number: int) -> str:
    """Spells out a number. num2words fails from 1,100 on, and hangs from a million on."""
    for size, name in ((10**9, "ቢሊዮን"), (10**6, "ሚሊዮን"), (1000, "ሺህ")):
        if number >= size:
            rest = f" {_amharic(number % size)}" if number % size else ""
            return f"{_amharic(number // size)} {name}{rest}"
    return _cardinal(number, "am")
