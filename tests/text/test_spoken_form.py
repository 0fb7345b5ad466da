import warnings
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.errors import UnspokenWarning
from unistream_jax.text.spoken_form import SpokenText, spoken_words


def said(pieces, language=None):
    text = SpokenText(language)
    return " ".join([word for piece in pieces for word in text.feed(piece)] + text.close())


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        (
            "Pay $1,204.50 by 3/4, up 7.5%.",
            "Pay one thousand two hundred four dollars and fifty cents by three quarters, "
            "up seven point five percent.",
        ),
        ("Zoë paid 10 € at the café", "Zoë paid ten euros at the café"),
        (
            "1999 cost £4.20 & 12",
            "nineteen ninety nine cost four pounds and twenty pence and twelve",
        ),
        (
            "$5 million, $2.5bn or $0.01",
            "five million dollars, two point five billion dollars or one cent",
        ),
        (
            "(21st) at 9:05, -3° in the 1980s",
            "(twenty first) at nine oh five, minus three degrees in the nineteen eighties",
        ),
        ("№ 2 at 74 ℃", "number two at seventy four degrees Celsius"),
        ("10-20 of 007, B12", "ten to twenty of zero zero seven, B twelve"),
    ],
)
def test_english_is_the_same_wherever_the_stream_is_cut(written, spoken):
    assert {said([written[:cut], written[cut:]]) for cut in range(len(written))} == {spoken}


def test_a_number_is_never_read_in_another_language():
    assert said(["Es sind 21."], "de-AT") == "Es sind einundzwanzig."
    for text, language in (("12 \u044f\u0431\u043b\u043e\u043a", None), ("7,5% mehr", "de")):
        with pytest.warns(UnspokenWarning, match="read as written"):
            assert said([text], language) == text


def test_an_emoji_is_left_out_and_reported():
    with pytest.warns(UnspokenWarning, match="\U0001f600"):
        assert said(["\u201cHi\U0001f600\u201d you"]) == "\u201cHi\u201d you"


@given(st.text(max_size=30) | st.text("0123456789$€%.,:/-' aé", max_size=30), st.integers(0, 30))
def test_no_letter_vanishes_and_pieces_do_not_matter(text, cut):
    with warnings.catch_warnings(action="ignore"):
        whole = said([text])
        assert said([text[:cut], text[cut:]]) == whole
    assert not Counter(filter(str.isalpha, text)) - Counter(whole) - Counter("stndrhkmbSTNDRHKMB")
    assert not any(map(str.isdecimal, "".join(spoken_words(text, "en"))))
