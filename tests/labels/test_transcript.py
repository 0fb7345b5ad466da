import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.data.utterance import Word
from unistream_jax.labels.transcript import spoken, spoken_timed
from unistream_jax.text.spoken_form import spoken_words
from unistream_jax.text.transcripts import marks_no_speech


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("[noise] yes please [laughter]", "yes please"),
        ("<unk> yes {BREATH} (laughs) please[door slams]. ++UH++ \u266a", "yes please."),
        ("[laughter-yes] (please) *coughs*", "yes (please)"),
        ("[noise] HE SAID I'M A FOOL. AM I A B C?", "He said I'm a fool. Am I A B C?"),
        ("MR. QUILL PAID $5", "mister Quill paid five dollars"),
        ("NASA has 12 GB", "NASA has twelve gigabytes"),
        ("我爱NBA", "我爱NBA"),
        ("Ich habe 3 Katzen", "Ich habe drei Katzen"),
        ("call Giuseppe Verdi 5", "call Giuseppe Verdi five"),
        ("3個あります", "三個あります"),
    ],
)
def test_a_transcript_holds_the_words_that_are_said(written, said):
    assert spoken(written, "") == said


def test_only_tags_of_sounds_mean_that_nobody_speaks():
    texts = "[noise] <SIL>", "(music)", "<unk>", "[inaudible]", "[noise] yes", ""
    assert [*map(marks_no_speech, texts)] == [True, True, False, False, False, False]


def timed(text):
    return [Word(word, 2 * n, 2 * n + 1) for n, word in enumerate(text.split())]


def test_spoken_words_share_the_time_of_the_written_ones():
    words, guessed = spoken_timed(timed("[door slams] I 1 2, 210 kg 你好"), (2,), "en")
    assert [(w.text, round(w.start, 2), round(w.end, 2)) for w in words] == [
        ("I", 4, 5),
        ("one", 6, 7),
        ("two,", 8, 9),
        ("two", 10, 10.41),
        ("hundred", 10.41, 11.36),
        ("ten", 11.36, 11.77),
        ("kilograms", 11.77, 13),
        ("你", 14, 14.5),
        ("好", 14.5, 15),
    ]
    assert guessed == (0, 3, 4, 5, 6, 7, 8)


WRITTEN = ["a", "5", "kg", "$1.50", "1/2", "000", "Dr.", "Bo", "年", "3个", "x_y", "😀", "pm"]


@given(st.lists(st.sampled_from(WRITTEN), max_size=9))
def test_timed_words_are_those_of_tts_and_stay_in_order(texts):
    words, _ = spoken_timed(timed(" ".join(texts)), (), "en")
    assert [word.text for word in words] == spoken_words(" ".join(texts), "en")
    edges = [0, *(time for word in words for time in (word.start, word.end)), 2 * len(texts)]
    assert all(a <= b + 1e-9 for a, b in itertools.pairwise(edges))
