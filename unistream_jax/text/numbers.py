"""Numbers, money and symbols in one written word, as they are said."""

import re
import unicodedata

from num2words import CONVERTER_CLASSES, num2words

CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "tn": "trillion"}
_SYMBOLS = {
    "%": "percent",
    "&": "and",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "#": "hash",
    "°": "degrees",
    "¢": "cents",
    "\u00d7": "times",
    "\u2212": "minus",
} | {sign: names[1] for sign, names in CURRENCIES.items()}
_MAX_DIGITS = 15  # A longer number is a code, and is read digit by digit.
_SIGN = f"[{''.join(CURRENCIES)}]"
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)*|(?<![\w.])\.\d+"
_SCALE = "|".join([*SCALES.values(), *sorted(SCALES, reverse=True)])


def _say(number: int, form: str = "cardinal") -> str:
    return re.sub(r",? (and )?|-", " ", num2words(number, to=form))


def _digits(digits: str) -> str:
    return " ".join(_say(int(digit)) for digit in digits)


def _amount(text: str) -> str:
    whole, *parts = text.replace(",", "").split(".")
    is_code = len(whole) > _MAX_DIGITS or (len(whole) > 1 and not int(whole[0]))
    said = _digits(whole) if is_code or not whole else _say(int(whole))
    return " point ".join([said, *map(_digits if len(parts) < 2 else _amount, parts)])


def _number(text: str) -> str:
    is_year = len(text) == 4 and text.isdecimal() and 1100 <= int(text) < 2100
    return _say(int(text), "year") if is_year else _amount(text)


def _money(sign: str, amount: str, scale: str | None = None) -> str:
    one, many, one_part, parts = CURRENCIES[sign]
    whole, _, cents = amount.partition(".")
    if scale or len(cents) > 2 or "." in cents:
        return f"{_amount(amount)} {SCALES.get((scale or '').lower(), scale or '')} {many}"
    said = [f"{_amount(whole or '0')} {one if whole == '1' else many}"]
    if count := int(cents.ljust(2, "0")):
        said = said[: whole not in ("", "0")]
        said.append(f"{_say(count)} {one_part if count == 1 else parts}")
    return " and ".join(said)


def _clock(hours: str, minutes: str) -> str:
    rest = f"{'oh ' * (int(minutes) < 10)}{_say(int(minutes))}" if int(minutes) else "o'clock"
    return f"{_say(int(hours))} {rest}"


def _fraction(above: str, below: str) -> str:
    if not 0 < int(above) < int(below) <= 10 or not int(above[0]):
        return f"{_amount(above)} {_amount(below)}"  # A date, or the like of 24/7.
    name = {2: "half", 4: "quarter"}.get(int(below)) or _say(int(below), "ordinal")
    return f"{_say(int(above))} {name}{'s' * (int(above) > 1)}"


def _range(low: str, high: str) -> str:
    rises = int(low) < int(high) and (len(low), len(high)) != (3, 4)  # That is a phone number.
    return f"{_number(low)} to {_number(high)}" if rises else f"{_digits(low)} {_digits(high)}"


def _decade(digits: str) -> str:
    return re.sub("ys$", "ies", _number(digits) + "s")


_RULES = [
    (r"(?<![\w%)-])-(?=[.\d]|" + _SIGN + ")", lambda: "minus"),
    (rf"({_SIGN})({_NUMBER})(?:({_SCALE})\b)?", _money),
    (rf"({_NUMBER})({_SIGN})", lambda amount, sign: _money(sign, amount)),
    (rf"({_NUMBER})%", lambda amount: f"{_amount(amount)} percent"),
    (r"(?<![\d:])([012]?\d):([0-5]\d)(?![\d:])", _clock),
    (r"(?<![\d/.,])(\d{1,4})[/\u2044](\d{1,4})(?![\d/])", _fraction),
    (r"(?<![\d.,-])(\d{1,4})[-\u2013](\d{1,4})(?![\d-]|[.,]\d)", _range),
    (
        r"(?<!\d)(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:st|nd|rd|th)\b",
        lambda n: _say(int(n.replace(",", "")), "ordinal"),
    ),
    (r"(?<!\d)(\d{1,3}0)'?s\b", _decade),
    (r"#(?=\d)|№", lambda: "number"),
    (r"°([CF])\b", lambda scale: "degrees " + {"C": "Celsius", "F": "Fahrenheit"}[scale.upper()]),
    (f"({_NUMBER})", _number),
    (f"([{re.escape(''.join(_SYMBOLS))}])", _SYMBOLS.get),
]
_PATTERNS = [(re.compile(pattern, re.IGNORECASE), say) for pattern, say in _RULES]


def in_english(word: str) -> str:
    """What is said has spaces around it. The rest stays as it is."""
    word = re.sub("[¼-¾⅐-⅞℃℉]", lambda sign: " " + unicodedata.normalize("NFKC", sign[0]), word)
    for pattern, say in _PATTERNS:
        word = pattern.sub(lambda match, say=say: f" {say(*match.groups())} ", word)  # type: ignore[misc]
    return word


def in_language(word: str, language: str) -> str:
    """Only whole numbers that stand alone, since separators and grammar differ by language."""
    match = re.fullmatch(r"(\W*)([1-9]\d{0,11}|0)(\W*)", word)
    if not match or language not in CONVERTER_CLASSES:
        return word
    return f"{match[1]}{num2words(int(match[2]), lang=language)}{match[3]}"
