"""Piper reads phrases from a data set's transcripts."""

from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, models

import unistream_jax as us
from unistream_jax.corpus.synthetic import PiperSpeaker, hum_corpus
from unistream_jax.recipes.corpus_stages import store_utterances

# The phonemizer would join "of the" and "in the".
TEXTS = {"train": "ONE OF THE DOGS IN THE HOUSE", "validation": "SHE SANG AGAIN"}


def test_each_split_is_read_from_its_own_transcripts_with_new_words_and_timestamps(tmp_path):
    pytest.importorskip("piper_tts")
    hums = zip(hum_corpus(2, 0), TEXTS.items(), strict=True)
    corpus = [replace(hum, words=None, text=text, split=split) for hum, (split, text) in hums]
    store_utterances(corpus, tmp_path / "data")
    tokens = ["[UNK]", "##ing", "abc", "marble", "1984"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    (tmp_path / "words").mkdir()
    Tokenizer(models.WordLevel(vocabulary, "[UNK]")).save(str(tmp_path / "words/tokenizer.json"))
    stage = us.PiperReadingStage(utterances=6, held_out=2, words=str(tmp_path / "words"))
    run = us.run_experiment(us.Experiment((stage,), str(tmp_path / "data")), tmp_path / "run")

    data = us.DataSet(run.output("reading"))
    assert [len(data[split]) for split in TEXTS] == [6, 2]
    texts = [label.text for label in data["train"].labels]
    assert any("marble" in text for text in texts) and any("of the" in text for text in texts)
    for split, text in TEXTS.items():
        for label in data[split].labels:
            assert set(label.text.split()) <= {*text.lower().split(), "marble"}
            times = [time for word in label.words for time in (word.start, word.end)]
            assert times == sorted(times) and times[-1] <= label.seconds
            assert all(word.end - word.start > 0.02 for word in label.words)


def test_a_steady_speaker_says_a_text_the_same_way_each_time():
    pytest.importorskip("piper_tts")
    speaker = PiperSpeaker("john", steady=True)
    first, second = (speaker.say("x", "she sang again") for _ in range(2))
    assert first.words == second.words
    np.testing.assert_allclose(first.audio, second.audio, atol=1e-4)
