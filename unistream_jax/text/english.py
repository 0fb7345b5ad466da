"""English text normalization: abbreviations, numbers, dates, times, money and measures.

wetext's grammar reads each number alone. What it misreads is first rewritten into a known form.
"""

import re
import unicodedata
from collections.abc import Callable

from unistream_jax.text.verbalizers import read_by_grammar

# An abbreviation's reading depends on the words beside it.
_YEAR = "January February March April May June July August September October November December"
MONTHS = _YEAR.split()
SHORT_MONTHS = {x[:3].lower(): x for x in MONTHS if len(x) > 3} | {"sept": "September"}
_ALWAYS = {"dr": "doctor", "mr": "mister", "mrs": "missus", "prof": "professor"}
_BEFORE_NAME = {
    "ms": "miss",
    "st": "saint",
    "mt": "mount",
    "rev": "reverend",
    "hon": "honorable",
    "gov": "governor",
    "sen": "senator",
    "rep": "representative",
    "gen": "general",
    "col": "colonel",
    "maj": "major",
    "capt": "captain",
    "lt": "lieutenant",
    "sgt": "sergeant",
}
_AFTER_NAME = {
    "dr": "drive",
    "st": "street",
    "ave": "avenue",
    "rd": "road",
    "blvd": "boulevard",
    "jr": "junior",
    "sr": "senior",
    "inc": "incorporated",
    "ltd": "limited",
}
_BEFORE_NUMBER = {"no": "number", "fig": "figure", "vol": "volume", "pp": "pages"} | SHORT_MONTHS
_PHRASES = {"vs": "versus", "e.g": "for example", "i.e": "that is", "approx": "approximately"}
_LISTED = {*_ALWAYS, *_BEFORE_NAME, *_AFTER_NAME, *_BEFORE_NUMBER, *_PHRASES, "etc"}
# Without a full stop, the others are too often words or names.
_UNDOTTED = {"vs", "etc", "Dr", "Mr", "Mrs", "Ms", "St", "Mt", "Prof", "Jr", "dr", "mr", "mrs"}
_UNDOTTED |= {short.title() for short in SHORT_MONTHS}
_PARTS = re.compile(r"(\W*)([A-Za-z]+(?:\.[a-z])?)(\.?)(\W*)")
_NAME = re.compile(r"[A-Z]\w*,?|first|second|third|\w+[^io]th")
_INITIALS = re.compile(r"\W*(?:(?:[^\W\d_]\.){2,}|[A-HJ-Z]\.)")

_SIGN = "[$€£¥₹₩]"
_AMOUNT = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_ALONE = r"(?<![\d.,:/-])", r"(?![\d/]|[.,:-]\d)"
_SHORT_MONTH = "|".join(map(str.title, SHORT_MONTHS))
_MONTH = "|".join([*MONTHS, _SHORT_MONTH])
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "tn": "trillion"}
_SCALE = "thousand|million|billion|trillion"
_HALF_DAY = r"(?i:[ap](?:m\b|\.m\b))"
_UNIT = r"[A-Za-z\u03bc]+[²³]?(?:/[A-Za-z]+[²³]?)?"
_CENTS = {"$": ("cent", "cents"), "€": ("cent", "cents"), "£": ("penny", "pence")}
# The grammar lacks or misreads these units. "(s)" marks the plural.
_UNITS = {
    "m": "meter(s)",
    "m/s": "meter(s) per second",
    "l": "liter(s)",
    "L": "liter(s)",
    "mL": "milliliter(s)",
    "gal": "gallon(s)",
    "tsp": "teaspoon(s)",
    "tbsp": "tablespoon(s)",
    "sec": "second(s)",
    "secs": "seconds",
    "mins": "minutes",
    "hr": "hour(s)",
    "hrs": "hours",
    "yrs": "years",
    "kph": "kilometer(s) per hour",
    "kHz": "kilohertz",
    "kB": "kilobyte(s)",
    "Gbps": "gigabit(s) per second",
    "V": "volt(s)",
    "W": "watt(s)",
    "kWh": "kilowatt hour(s)",
    "mAh": "milliampere hour(s)",
    "dB": "decibel(s)",
    "px": "pixel(s)",
    "USD": "dollar(s)",
    "EUR": "euro(s)",
    "GBP": "pound(s)",
    "bn": "billion",
    "¢": "cent(s)",
    "₹": "rupee(s)",
}
_NOT_UNITS = {"f", "x", "sat", "sun", *map(str.lower, MONTHS), *SHORT_MONTHS}
_SYMBOLS = {
    "%": "percent",
    "&": "and",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "#": "hash",
    "°": "degrees",
    "§": "section",
    "№": "number",
    "±": "plus or minus",
    "÷": "divided by",
    "≈": "approximately",
    "≤": "at most",
    "≥": "at least",
    "\u00d7": "times",
    "\u2212": "minus",
    "$": "dollars",
    "€": "euros",
    "£": "pounds",
    "¥": "yen",
    "₹": "rupees",
    "¢": "cents",
    "²": "squared",
    "³": "cubed",
}
_ADDRESS = re.compile(
    r"(?:https?://|www\.|\b\w[\w.+-]*@)[\w-]+(?:\.[\w-]+)+(?:/[\w/.?=&%-]*\w)?/?", re.ASCII
)
# This matches two written words that are read together, with a line break between them.
_JOINED = re.compile(
    rf"(?<![\d.,:/])\d{{1,3}}\n\d{{3}}(?![\d/:])"
    r"|\d{3}\)?\n\d{3}-\d{4}|\d{3} \d{3}\n\d{4}"
    rf"|\d\n(?:\d+/\d|[¼-¾⅐-⅞%°℃℉¢]|{_SIGN}(?!\d)|{_HALF_DAY}|(?:{_MONTH})\b)"
    rf"|\d(?:st|nd|rd|th)\n(?:{_MONTH})\b|^\W*{_SIGN}\n\d|{_SIGN}.*\d\n(?:{_SCALE})\b"
    r"|[\dmM%]\n[-\u2013*x<>=]$| [-\u2013*x<>=]\n\W?\d"
)


def may_be_abbreviation(word: str) -> bool:
    """Returns whether the word is an abbreviation in some contexts."""
    parts = _PARTS.fullmatch(word)
    return bool(parts and parts[2].lower() in _LISTED and (parts[3] or parts[2] in _UNDOTTED))


def goes_on_after(word: str) -> bool:
    """Returns whether its full stop belongs to a title or an initial, in whatever language."""
    title = word.lower().removesuffix(".") in _ALWAYS
    return title or word.removesuffix(".") in ("Ms", "St") or bool(_INITIALS.fullmatch(word))


def expand_abbreviation(previous: str, word: str, following: str) -> str:
    """Expands a word that passes `may_be_abbreviation`. A full stop that ends a sentence stays."""
    opening, short, stop, closing = _PARTS.findall(word)[0]
    key, first = short.lower(), "" if closing else following.lstrip("\"'(\u201c\u2018")[:1]
    after_name = bool(_NAME.fullmatch(previous)) and short[0].isupper()
    before_name = first.isupper() and short[0].isupper()
    ending = stop * (not closing and (not following or first.isupper()))
    if key in _BEFORE_NUMBER and first.isdecimal():
        said = _BEFORE_NUMBER[key]
    elif key in _BEFORE_NAME and before_name:
        said = _BEFORE_NAME[key]
    elif key in _AFTER_NAME and after_name and not (key in _ALWAYS and before_name):
        said = _AFTER_NAME[key] + ending
    elif key in _ALWAYS:
        said = _ALWAYS[key] + ending * (not following)
    elif key in _PHRASES:
        said = _PHRASES[key]
    elif key == "etc":
        said = "et cetera" + ending
    else:
        return word
    return opening + said + closing


def may_go_on(written: str) -> bool:
    """Returns whether the next word may change how this text is read."""
    return bool(
        re.search(
            rf"(?:\d(?:st|nd|rd|th|%| ?{_HALF_DAY}(?:(?<=\..)\.)?)?|\(\d{{3}}\)"
            r"| [-\u2013*x<>=])$",
            written,
        )
        or re.fullmatch(rf"\W*{_SIGN}|.*[¼-¾⅐-⅞]", written)
    )


def goes_with(written: str, word: str) -> bool:
    """Returns whether `word` is read together with the text before it."""
    if _JOINED.search(f"{written}\n{word}"):
        return True
    unit = re.fullmatch(
        rf"({_UNIT})\W*", re.sub("/[a-z]{3,}", "", word.replace("\u00b5", "\u03bc"))
    )
    return bool(unit and written[-1].isnumeric() and _is_unit(unit[1]))


def _is_unit(word: str) -> bool:
    if word in _UNITS:
        return True
    if len(word) > 6 or word.lower() in _NOT_UNITS:
        return False
    return _read(f"2 {word}").lower() not in (f"two {word.lower()}", f"2 {word.lower()}")


def _read(text: str) -> str:
    return read_by_grammar(text, "en")


def _digits(digits: str) -> str:
    return " ".join(_read(digit) for digit in digits if digit.isdecimal())


def _ordinal(day: str) -> str:
    number = int(day)
    ending = {1: "st", 2: "nd", 3: "rd"}.get(number % 10 * (number // 10 != 1), "th")
    return f"{number}{ending}"


def _day_of(day: str, month: str) -> str:
    return f" the {_ordinal(day)}|of {SHORT_MONTHS.get(month.lower(), month)}"


def _with_cents(sign: str, whole: str, cents: str) -> str:
    count = int(cents.ljust(2, "0"))
    parts = [f"{sign}{whole}"] * (whole != "0" or not count)
    return " and ".join(parts + [f"{count} {_CENTS[sign][count > 1]}"] * bool(count))


def _as_quantity(number: str) -> str:
    """Adds a comma to four digits, which the grammar would take for a year."""
    return re.sub(r"^(\d)(\d{3})$", r"\1,\2", number)


def _measure(amount: str, unit: str) -> str:
    name = _UNITS[unit].replace("(s)", "" if amount == "1" else "s")
    return f"{_as_quantity(amount)}|{name}"


def _slashed(above: str, below: str) -> str:
    if above == below or not int(above) * int(below) or f"{above}/{below}" in ("24/7", "9/11"):
        return f"{above}|{below}"
    if len(above) == 4 and int(below) in (int(above) + 1, (int(above) + 1) % 100):  # Two years.
        return f"{above} to {below}"
    return f"{above} over {below}" if int(above) > max(int(below), 9) else f"{above}/{below}"


# These apply in order. A bar separates what the grammar must not read together.
_REWRITES: list[tuple[str, str | Callable[..., str]]] = [
    ("[¼-¾⅐-⅞℃℉\u00b5]", lambda sign: " " + unicodedata.normalize("NFKC", sign)),
    ("\u2044", "/"),
    (r"(?<=\d)  +", " "),
    ("[\u2010-\u2013\u2212](?= ?\\W?\\d)|(?<=\\d)\u2014(?=\\d)", "-"),
    # Telephone numbers and grouped digits.
    (
        rf"{_ALONE[0]}((?:1-)?(?:\(\d{{3}}\) ?|\d{{3}}[-. ])\d{{3}}[-. ]\d{{4}}"
        rf"|\d{{3}}-\d{{3}}[1-9]){_ALONE[1]}",
        lambda number: ", ".join(map(_digits, re.findall(r"\d+", number))),
    ),
    (r"(?<![\d.,:/])([1-9]\d{0,2}(?: \d{3})+)(?![\d/:])", lambda number: number.replace(" ", ",")),
    (r"(?<=\d)['\u2019](?=\d{3}(?!\d))", ","),
    # Dates and times.
    (r"(?<=\d{4}-\d\d-\d\d)T(?=\d\d:)", " at "),
    (
        rf"{_ALONE[0]}(\d\d?)\.(\d\d?)\.(\d{{4}}){_ALONE[1]}",
        lambda day, month, year: f"{year}-{month:0>2}-{day:0>2}",
    ),
    (rf"{_ALONE[0]}(\d\d?/\d\d?)/([0-4]\d){_ALONE[1]}", r"\1/20\2"),
    (rf"{_ALONE[0]}(\d\d?/\d\d?)/(\d\d){_ALONE[1]}", r"\1/19\2"),
    (rf"\b({_SHORT_MONTH})\.", r"\1"),
    (rf"(?<![\d.,:/])([0-2]?\d|3[01])(?:st|nd|rd|th)?[ -]({_MONTH})\b", _day_of),
    (r"(?<=\d:\d\d):00Z?(?!\d)", ""),
    (r"(?<![\d:])24:00(?![\d:])", "24|o'clock"),
    (rf"(?<=\d) ?({_HALF_DAY})(?:(?<=\..)\.(?=.))?", lambda half: f" {half[0].upper()}M"),
    # Arithmetic, ranges and signs.
    (r"(?<=\d) ?[*x] ?(?=\W?\d)", " times "),
    (r"(?<=\d)x\b", " times"),
    (r"(?<=\d)e(?=-\d)", " times 10^"),
    (r"(?<=\d)\^(?=-?\d)", "|to the power of "),
    (r"(?<=\d) ?- ?(?=[\d.]+ ?=)", " minus "),
    (r"([<>~])(?= ?\W?\d)", {"<": " less than ", ">": " more than ", "~": " about "}.__getitem__),
    (r"(?<![\d/-])(\d+)-([1-9]/\d\d?)(?![\d/])", r"\1 \2"),
    (r"(?<![\d-])(\d+)-\1(?![\d.,:-]?\d)", r"\1|\1"),
    (rf"({_SIGN})({_AMOUNT}) ?- ?(?=\d)", r"\2 to \1"),
    (
        rf"(?<![\w.,:/])(?<!\w-)(\d[\d.,:/]*(?:%|°[CF]?| [AP]M| ?[a-z]{{1,3}})?) ?- ?"
        rf"(?=-?{_SIGN}?\d[\d.,:/]*+(?!-\d))",
        r"\1 to ",
    ),
    (rf"(?<![\w%)-])-(?=\.?\d|{_SIGN})", " minus "),
    (rf"({_SIGN})-(?=\d)", r" minus \1"),
    (r"#(?=\d)", " number "),
    # Money.
    (rf"({_AMOUNT}) ?({_SIGN})(?! ?\d)", r"\2\1"),
    (rf"({_SIGN}) ?(\.?)(?=\d)", lambda sign, point: sign + "0." * bool(point)),
    (
        rf"({_SIGN}{_AMOUNT})((?i:{'|'.join(_SCALES)}))\b",
        lambda amount, scale: f"{amount} {_SCALES[scale.lower()]}",
    ),
    (rf"([$€£¥₹])({_AMOUNT}) ({_SCALE})", r"\2|\3 \1"),
    (rf"({_SIGN}{_AMOUNT})/(?=[a-z])", r"\1|per "),
    (r"([$€£])([\d,]+)\.(\d\d?)(?![\d.]*\d)", _with_cents),
    (rf"₹({_AMOUNT})", r"\1₹"),
    # Measures and the rest.
    (r"(?<=/\d)ths\b|(?<=/\d\d)ths\b", ""),
    (r"(?<=\d)( ?[a-z]{1,3})/(?=[a-z]{3,})", r"\1|per "),
    (r"(?<!\d)(\d)['\u2019\u2032](\d\d?)(?!\d)[\"\u201d\u2033]?", r"\1 ft \2 inches"),
    (r"(?<![\d.,])([12]\d\d0)['\u2019]?s\b", lambda year: _plural(_say(year))),
    (r"(?<![\d.,])(\d0)['\u2019]?s\b", lambda tens: _plural(_say(tens))),
    (r"(?<![\w.,])(?![48]K)(\d{1,3}(?:\.\d+)?)[kK]\b", r"\1|thousand"),  # 4K is a screen.
    (r"(?<![\w.,])(\d{1,3}(?:\.\d+)?)M\b", r"\1|million"),
    (r"(?<![\d.,/])(\d+(?:\.\d+){2,})", lambda version: version.replace(".", " point ")),
    (rf"{_ALONE[0]}(\d{{1,4}})/(\d{{1,4}}){_ALONE[1]}", _slashed),
    (rf"(?<![A-Za-z\d.,/])({_AMOUNT}(?:/\d+)?) ?({'|'.join(_UNITS)})(?![\w/²³])", _measure),
]
_PATTERNS = [(re.compile(pattern), new) for pattern, new in _REWRITES]
_ENTITY = re.compile(
    rf"(?P<number>{_SIGN}?(?:(?<![\w.])\.)?\d+(?:[.,:/-]\d+)*(?: \d+/\d+)?)"
    rf"(?P<suffix>(?:st|nd|rd|th)\b| ?(?:%|°[CF]?)| (?:[AP]M|{_SCALE})\b"
    rf"| ?(?P<unit>{_UNIT})(?![^\W\d]))?"
)
_TEENS = "ten|eleven|twelve|[a-z]+teen|twenty"
_CORRECTIONS = [
    (r"^thousand\b", "one thousand"),
    (
        r"\b(hundred|thousand|[mb]illion|trillion) and (?!an? |\w+ (?:\w+ths|thirds|quarters))",
        r"\1 ",
    ),
    (r"\boh\b", "zero"),
    (rf"^((?:the \w+(?: \w+)? of \w+ )?(?:{_TEENS})) zero (?=\w+$)", r"\1 oh "),
    (r"\bo (?=\w)", "oh "),
    (r"\b([AP])M\b", lambda half: f"{half[1].lower()} m"),
    (rf"(?<=of )(?i:{'|'.join(MONTHS)})\b", lambda month: month[0].title()),
]


def _plural(words: str) -> str:
    return re.sub("ys$", "ies", words + "s")


def _say(number: str, suffix: str = "") -> str:
    """Reads one number, date or time with its unit, in parts if the grammar cannot read it."""
    if number.isdecimal() and (len(number) > 15 or number[0] == "0") and not suffix:
        return _digits(number)
    if re.fullmatch(r"\d{4}", number) and not 1100 <= int(number) < 2100:
        number = _as_quantity(number)
    said = _read(number + suffix)
    if re.search(r"[^A-Za-z' ]|divided by", said):
        if suffix:
            return f"{_say(number)} {suffix}"
        if number.replace(",", "").isdecimal() and re.fullmatch(_AMOUNT, number):
            return _digits(number)
        return re.sub(r"\d+", lambda part: f" {_say(part[0])} ", re.sub("[-/:]", " ", number))
    for pattern, new in _CORRECTIONS:
        said = re.sub(pattern, new, said)  # type: ignore[call-overload]
    return said


def _entity(found: re.Match[str]) -> str:
    number, suffix = found["number"], found["suffix"] or ""
    in_name = found.string[: found.start()][-1:].isalpha()  # As in "B12s".
    if found["unit"] and (in_name or not _is_unit(found["unit"])):
        return f" {_say(number)} {suffix}"
    return f" {_say(number, suffix)} "


def in_english(written: str, previous: str = "", following: str = "") -> str:
    """Spells out numbers and symbols, with spaces around them. The other words are context."""
    if following and not following[0].isupper():  # The sentence goes on.
        written = re.sub(r"(?i)(?<=[ap]\.m)\.$", "", written)
    if address := _ADDRESS.search(written):
        said = re.sub(r"\d", r" \g<0> ", _read(address[0]).lower())
        written = f"{written[: address.start()]} {said} {written[address.end() :]}"
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), written)
    if previous in MONTHS and re.fullmatch(r"(?:[0-3]?\d[-\u2013])?[0-3]?\d\W*", text):
        text = re.sub(r"\d+", lambda day: _ordinal(day[0]) if int(day[0]) < 32 else day[0], text)
    for pattern, new in _PATTERNS:
        if isinstance(new, str):
            text = pattern.sub(new, text)
        else:
            text = pattern.sub(lambda x, new=new: new(*(x.groups() or [x[0]])), text)  # type: ignore[misc]
    text = _ENTITY.sub(_entity, text).replace("|", " ")
    text = re.sub(f"[{re.escape(''.join(_SYMBOLS))}]", lambda x: f" {_SYMBOLS[x[0]]} ", text)
    return re.sub(r"^ the\b", "", text) if previous.lower() == "the" else text
