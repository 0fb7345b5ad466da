"""Faults that users of other speech toolkits report, tried on the smoke model.

The others of that list are tested beside their subject: numbers and lost letters (text/), endless
loops, dropped last words, full caches, leaks and recompiling (unistream/, serving/), resuming
(train/, cluster/), Windows files (corpus/), codebook collapse (layers/), and scoring (evaluation/).
"""

import jax
import numpy as np
import pytest

import unistream_jax as us
from unistream_jax.cli.main import main
from unistream_jax.corpus.synthetic import hum_words
from unistream_jax.evaluation import signal_scores
from unistream_jax.labels.forced_alignment import Alphabet, align_words
from unistream_jax.text.spoken_form import spoken_words

RNG = np.random.default_rng(0)


def hummed(text):
    return hum_words("x", text.split(), "low", RNG).audio, 24000


@pytest.fixture(scope="module")
def model(smoke):
    return us.load(smoke / "export/unistream")


def said(model, text, voice=hummed("mi do")):
    return [word.text for word in model.transcribe(model.synthesize(text, voice), 24000)]


def test_one_word_is_audible_and_none_gives_no_audio(model):
    assert all(model.synthesize(text, hummed("mi do")).std() > 0.01 for text in ("Do.", "re"))
    assert [len(model.synthesize(text)) for text in ("", "...")] == [0, 0]


def test_a_long_prompt_is_cut_and_its_words_do_not_leak(model):
    samples = np.tile(hummed("fa fa fa")[0], 45)
    assert "fa" not in (words := said(model, "do re do", (samples, 24000))) and words
    one, other = (model.prompts.get((x, 24000), True) for x in (samples, np.tile(samples, 2)))
    jax.tree.map(np.testing.assert_array_equal, one, other)


def test_it_stops_by_itself(model, recwarn):
    assert all(said(model, " ".join(["do", "fa", "re", "mi"][:count])) for count in range(1, 5))
    assert not [warning for warning in recwarn if warning.category is us.CutOffWarning]


def test_streamed_audio_has_no_header_and_only_whole_samples(smoke, model, capsysbinary):
    assert (
        main(["speak", "--model", f"{smoke}/export/unistream", "--text", "do re mi", "--out", "-"])
        == 0
    )
    pcm = np.frombuffer(capsysbinary.readouterr().out, "<i2")
    np.testing.assert_allclose(pcm / 32767, model.synthesize("do re mi"), atol=1e-4)


def test_mains_hum_is_no_speech(model):
    time = np.arange(30 * 24000) / 24000
    assert model.transcribe(0.003 * np.sin(2 * np.pi * 50 * time), 24000) == []


def test_numbers_and_prices_get_ordered_times():
    words = [" ".join(spoken_words(word)) for word in ["1999", "cost", "£4.20", "&", "12"]]
    alphabet = Alphabet(["<pad>", "|", *"abcdefghijklmnopqrstuvwxyz"], 0, 1)
    timing = align_words(np.log(RNG.dirichlet(np.ones(28), 200)), words, alphabet, 0.02)
    assert (np.diff(timing.times.ravel()) > -1e-9).all() and not timing.guessed.any()


def test_pesq_survives_three_minutes():
    pytest.importorskip("pesq")
    samples = np.resize(hummed("do re mi fa")[0], 180 * 24000)
    assert signal_scores.pesq(samples, samples) > 4
