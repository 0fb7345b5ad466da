import copy
import datetime
import itertools
import random
import re
import subprocess
import sys
import unicodedata
import warnings
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import CONVERTER_CLASSES, num2words

import unistream_jax as us
from unistream_jax.text.spoken_form import MOST_HELD_WORDS, SpokenText, spoken_words


def said(pieces, language=None):
    text = SpokenText(language, warns=False)
    return [word for piece in pieces for word in text.feed(piece)] + text.close()


def table(rows):
    return [tuple(row.strip().split(" => ")) for row in rows.strip().splitlines()]


ENGLISH = table("""
    5-10% => five to ten percent
    2 1/2 => two and a half
    3/16 => three sixteenths
    \u20135 => minus five
    1 000 000 => one million
    2031-04-09 => the ninth of April twenty thirty one
    12kg => twelve kilograms
    Dr. Quill => doctor Quill
    7:00 pm => seven p m
    ### Title => Title
    [noise] yes please [laughter] => yes please
    5\u201310 km, 1990-1995, 5 - 10 => five to ten kilometers, nineteen ninety to nineteen ninety five, five to ten
    $5-10 or 1st-3rd => five to ten dollars or first to third
    7:00 pm - 9:00 pm => seven p m to nine p m
    -10--5, 750-1250, 50-50 => minus ten to minus five, seven hundred fifty to twelve fifty, fifty fifty
    3-1/2 m² on 5th Ave. => three and a half square meters on fifth avenue.
    12/31/99, 9 Apr. 2031 => the thirty first of December nineteen ninety nine, the ninth of April twenty thirty one
    1'000 kg/day in 1999/2000 => one thousand kilograms per day in nineteen ninety nine to two thousand
    9am-5pm => nine a m to five p m
    1½ cups, 24/7 => one and a half cups, twenty four seven
    \u22120.5% or -$5 => minus zero point five percent or minus five dollars
    5 - 3 = 2 => five minus three equals two
    12\u202f345.6 => twelve thousand three hundred forty five point six
    April 9, 2031 => April ninth, twenty thirty one
    on the 12th May or Jan. 5 => on the twelfth of May or January fifth
    9.4.2031 => the ninth of April twenty thirty one
    1 m, 1500 m, 60 mph, 5 kWh => one meter, one thousand five hundred meters, sixty miles per hour, five kilowatt hours
    5 in a box, 2 may go => five in a box, two may go
    Prof. Lee of St. John on Main St. => professor Lee of saint John on Main street.
    No. It is No. 5 => No. It is number five
    at 7 a.m. we, at 8 p.m. Then => at seven a m we, at eight p m. Then
    $1,204.50 => one thousand two hundred four dollars and fifty cents
    by 3/4, up 7.5%. => by three quarters, up seven point five percent.
    Zoë paid 10 € at the café => Zoë paid ten euros at the café
    1999 cost £4.20 & 12 => nineteen ninety nine cost four pounds and twenty pence and twelve
    $5 million, $2.5bn, $5k, $0.01 => five million dollars, two point five billion dollars, five thousand dollars, one cent
    (21st) at 9:05, -3° => (twenty first) at nine oh five, minus three degrees
    № 2 at 74 ℃ in the 1980s => number two at seventy four degrees Celsius in the nineteen eighties
    10-20 of 007, B12 => ten to twenty of zero zero seven, B twelve
    "12" or 555-1234 => "twelve" or five five five, one two three four
    jo@example.com => jo at example dot com
""")  # noqa: E501
ENGLISH += [
    ("## 2 **bold** `ways`\r\n\r\n- _one_\n* [two](http://a.b/c)", "two bold ways one two"),
    ("> so\n---\n```python\nx\n```\n| a | 5 |\n|---|:-:|\n- 5 cats", "so x a five five cats"),
]
OTHERS = [
    ("de-AT", "Ich habe 3 Katzen.", "Ich habe drei Katzen."),
    ("de", "7,5% von 1.000", "sieben Komma fünf Prozent von eintausend"),
    ("de", "5-10 €", "fünf bis zehn Euro"),
    ("fr", "cafe\u0301", "caf\u00e9"),
    ("vi", "-5", "âm năm"),
    ("am", "2500", "ሁለት ሺህ አምስት መቶ"),
    ("am", "1234567", "አንድ ሚሊዮን ሁለት መቶ ሠላሳ አራት ሺህ አምስት መቶ ስድሳ ሰባት"),
    ("te", "10000000000", " ".join(["ఒకటి", *["సున్న"] * 10])),
    (None, "2024年5月3日下午7:00见", "二零二四年五月三日下午七点见"),
    (None, "第2名有2个", "第二名有两个"),
    ("zh", "5-10%", "百分之五到百分之十"),
    (None, "サイズは12kgです", "サイズは十二キログラムです"),
]


@pytest.mark.parametrize(("language", "written", "spoken"), [(None, *x) for x in ENGLISH] + OTHERS)
def test_the_spoken_form_is_right_wherever_the_stream_is_cut(language, written, spoken):
    assert us.spoken_form(written, language) == spoken
    for cut in range(len(written)):
        assert said([written[:cut], written[cut:]], language) == spoken_words(spoken, language)


def test_english_numbers_and_dates_agree_with_another_library():
    def plain(text):
        return re.sub(r",? (and )?|-", " ", text)

    rng = random.Random(0)
    for number in (rng.randrange(10 ** rng.randint(1, 14)) for _ in range(150)):
        grouped, words = f"{number:,}", plain(num2words(number))
        assert us.spoken_form(grouped) == us.spoken_form(grouped.replace(",", " ")) == words
        if number > 1:
            assert us.spoken_form(f"-{number} kg") == f"minus {words} kilograms"
            assert us.spoken_form(f"${number}") == f"{words} dollars"
        day = datetime.date(2010, 1, 1) + datetime.timedelta(number % 30_000)
        date = plain(f"the {num2words(day.day, True)} of {day:%B} {num2words(day.year, to='year')}")
        assert us.spoken_form(str(day)) == us.spoken_form(f"{day:%d %b %Y}") == date


@pytest.mark.parametrize("language", sorted({code[:3].strip("_") for code in CONVERTER_CLASSES}))
def test_every_language_spells_out_a_number_of_any_length(language):
    for length in range(1, 22):
        spoken = us.spoken_form(("1234567890" * 3)[:length], language)
        assert spoken and not re.search(r"\d", spoken)


def test_a_number_is_never_read_in_another_language():
    for text, language in (("12 \u044f\u0431\u043b\u043e\u043a", None), ("12 ndizi", "sw")):
        with pytest.warns(us.UnspokenWarning, match="read as written"):
            assert us.spoken_form(text, language) == text


def test_an_emoji_is_left_out_and_reported():
    with pytest.warns(us.UnspokenWarning, match="\U0001f600"):
        assert us.spoken_form("\u201cHi\U0001f600\u201d you") == "\u201cHi\u201d you"


def test_plain_words_are_not_changed_or_delayed_and_load_no_library():
    text = "Well-known Zoë said: \u201cI can't \u2014 may we, in the U.S.?\u201d"
    reader = SpokenText()
    assert [reader.feed(f"{word} ") for word in text.split()] == [[word] for word in text.split()]
    program = (
        f"import sys, unistream_jax as us; assert us.spoken_form({text!r}) == {text!r};"
        "print(*{'wetext', 'num2words', 'py3langid', 'numpy', 'jax'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", program]).strip()


def test_chinese_comes_out_by_character_before_the_text_ends():
    reader = SpokenText()
    assert reader.feed("你好。世界" * 60)[-3:] == ["你", "好。", "世"]
    assert reader.close() == ["界"]


@pytest.mark.parametrize("endless", ["000 ", "1 - ", "Dr. ", "1年"])
def test_waiting_is_bounded(endless):
    assert SpokenText().feed("1 " + endless * (MOST_HELD_WORDS + 1))


def test_a_copy_is_independent():
    reader = SpokenText()
    reader.feed("12 k")
    assert copy.copy(reader).feed("m ") == ["twelve", "kilometers"]
    assert reader.feed("g ") == ["twelve", "kilograms"]


PARTS = [
    *"0159$€%.,:/-'\"\\*#_|[]()& \n\u2013½²年好。の\u044f",
    "000",
    " ",
    " ",
    "kg",
    "pm",
    "Dr.",
    "May",
]
TEXTS = st.text(max_size=30) | st.lists(st.sampled_from(PARTS), max_size=20).map("".join)


@settings(max_examples=400)
@given(TEXTS, st.lists(st.integers(0, 40), max_size=5), st.sampled_from([None, "en", "de", "zh"]))
def test_pieces_give_the_words_of_the_whole_text(text, cuts, language):
    whole = said([text], language)
    edges = itertools.pairwise([0, *sorted(cuts), None])
    assert said([text[start:stop] for start, stop in edges], language) == whole
    with warnings.catch_warnings(action="ignore"):
        assert "".join(us.spoken_form(text, language).split()) == "".join(whole)
    assert not (language and re.search(r"\d", "".join(whole)))


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="[<{`~"), max_size=30))
def test_no_letter_beyond_an_abbreviation_vanishes(text):
    text = unicodedata.normalize("NFC", text)
    letters = Counter(c for c in text if unicodedata.category(c)[0] == "L" and c > "\u00b5")
    assert not letters - Counter("".join(said([text]))) - Counter("\u03bc")
