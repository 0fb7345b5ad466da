import random

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.corpus.readers.annotations import Annotations
from unistream_jax.corpus.synthetic import VOCABULARY
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError
from unistream_jax.labels.merge import TimingErrorModel, merge
from unistream_jax.labels.timing import Timing, Unaligned, transferred
from unistream_jax.labels.vote import vote

WORDS = st.lists(st.sampled_from(["a", "b", "c", "d-e"]), max_size=8)


@pytest.mark.parametrize(
    ("texts", "expected", "disputed"),
    [
        ('"Their, Bob!" | there bob | There, Bob.', '"There, Bob!"', 0),
        ("A well-known UM. | a well known | A well known", "A well-known.", 0),
        ("THE SAT | the cat sat | The cat sat.", "THE CAT SAT", 0),
        ("we saw x | we saw y | we saw z", "we saw", 1 / 3),
        ("I met him | i met ann | I met Ann.", "I met Ann", 0),
        (" | good day sir | Good day.", "Good day.", 1 / 3),
    ],
)
def test_votes_worked_out_by_hand(texts, expected, disputed):
    assert vote(*map(str.split, texts.split("|"))) == (expected.split(), pytest.approx(disputed))


@given(WORDS.filter(len), WORDS, st.integers(0, 2))
def test_two_sources_that_agree_win(agreed, other, place):
    sources = [agreed, agreed]
    sources.insert(place, other or ["z"])
    assert (
        " ".join(vote(*sources).words).replace("-", " ").split()
        == " ".join(agreed).replace("-", " ").split()
    )


def test_the_vote_beats_each_source_on_seeded_errors():
    rng = random.Random(0)

    def garbled(words, rate):
        def fate(word):
            wrong = rng.choice(VOCABULARY)
            return rng.choices([[word], [], [wrong], [word, wrong]], [3 / rate - 3, 1, 1, 1])[0]

        return [kept for word in words for kept in fate(word)]

    truths = [rng.choices(VOCABULARY, k=20) for _ in range(200)]
    sources = [[garbled(words, rate) for words in truths] for rate in (0.05, 0.1, 0.15)]
    voted = [vote(*three).words for three in zip(*sources, strict=True)]
    *alone, together = (
        jiwer.wer([*map(" ".join, truths)], [*map(" ".join, each)]) for each in (*sources, voted)
    )
    assert together < min(alone) / 2


def timing(times, guessed=False):
    return Timing(np.array(times, float), np.full(len(times), guessed))


def test_the_merge_weighs_by_error_and_ignores_outliers_and_guesses():
    good, fair = TimingErrorModel((0.01, 0.01)), TimingErrorModel((0.02, 0.02), (0.1, 0.1))
    sources = [timing([(1, 2)]), timing([(1.15, 2.9)]), timing([(1.05, 2.05)], guessed=True)]
    merged = merge(sources, [good, fair, good], 3)
    np.testing.assert_allclose(merged.times, [(1.01, 2)], atol=1e-5)
    overruled = merge(
        [timing([(0, 2)]), timing([(1, 2)]), timing([(1, 2)])],
        [TimingErrorModel((0.02, 0.02)), TimingErrorModel(), TimingErrorModel()],
        3,
    )
    assert overruled.times[0, 0] == pytest.approx(1)
    with pytest.raises(Unaligned, match="out of order"):
        merge([timing([(2, 3), (0, 1)])], [good], 3)


def test_fitted_weights_beat_every_source():
    rng, true = np.random.default_rng(0), np.arange(800.0).reshape(-1, 2) / 2 + 1

    def heard(bias, spread):
        return (
            true + bias + rng.normal(0, spread, true.shape) + 0.2 * (rng.random(true.shape) < 0.03)
        )

    kinds = (0.0, 0.02), (0.05, 0.025), (-0.03, 0.04)
    models, found = (
        [TimingErrorModel.fitted(heard(*kind), true) for kind in kinds],
        [heard(*k) for k in kinds],
    )
    merged = merge([*map(timing, found)], models, 500).times
    assert np.abs(merged - true).mean() < 0.8 * min(np.abs(x - true).mean() for x in found)
    assert (np.diff(merged.ravel()) >= 0).all()


def test_words_that_a_file_spells_otherwise_share_their_gap():
    timed = [Word("IN", 0, 1), Word("42", 1, 2.6), Word("go", 3, 4)]
    found = transferred(timed, ["In", "forty", "two,", "go", "on"])
    np.testing.assert_allclose(found.times, [(0, 1), (1, 2), (2, 2.6), (3, 4), (4, 4)])
    assert found.guessed.tolist() == [False, True, True, False, True]
    with pytest.raises(Unaligned, match="other words"):
        transferred(timed, ["x", "y", "z"])


GRID = """File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n2\n<exists>\n1
"IntervalTier"\n"words"\n0\n2\n3\n0\n0.5\n""\n0.5\n1\n"Zoë"\n1\n2\n"go"\n"""


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.CTM", ";; note\nU1 1 1 1 go 0.9\n\nu2 1 0 1 no\nu1 A 0.5 0.5 Zoë\n", "utf-8-sig"),
        ("grids/U1.TextGrid", GRID, "utf-8-sig"),
        ("grids/U1.TEXTGRID", GRID, "utf-16"),
    ],
)
def test_ctm_and_textgrid_files_give_the_same_words(tmp_path, name, text, encoding):
    (tmp_path / "grids").mkdir()
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    found = Annotations(tmp_path / name.partition("/")[0])
    assert found.words("ann/u1.wav") == [Word("Zoë", 0.5, 1), Word("go", 1, 2)]
    assert found.text("u1") == "Zoë go" and found.words("u3") is None


def test_a_hypothesis_is_never_taken_from_another_folders_file(tmp_path):
    (tmp_path / "h.txt").write_text("ann/1.wav yes\nann/2.wav no\nbob/2.wav maybe\n")
    found = Annotations(tmp_path / "h.txt")
    assert [*map(found.text, ["1", "bob/1.wav", "2", "BOB/2.wav"])] == ["yes", None, None, "maybe"]
    (tmp_path / "h.ctm").write_text("u 1 soon 1 word")
    with pytest.raises(UserError, match=r"h\.ctm:1: expected"):
        Annotations(tmp_path / "h.ctm")
