"""FlashTTS's stacked tracks, and the segments into which it cuts a text."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.toys import TEXT
from unistream_jax.data.labels import Label
from unistream_jax.data.utterance import Word
from unistream_jax.flashtts.batches import (
    Sentence,
    TrackLayout,
    label_words,
    pack_tracks,
    text_tokens,
)
from unistream_jax.flashtts.objectives import mtp_targets
from unistream_jax.flashtts.token_stream import Segmenter
from unistream_jax.text.tokenizer import TextTokenizer


def test_a_transcript_in_capitals_is_read_in_normal_case():
    label = Label("x", "", 24000, (Word("HE", 0, 0.3), Word("SAID", 0.4, 0.8)))
    assert label_words(label) == ["He", "said"]


@pytest.mark.parametrize(("language", "name"), [("", "Dr."), ("de", "Dr."), ("", "J.")])
def test_a_title_or_an_initial_ends_no_segment(language, name):
    words = ["we", "ask", "dr", "doctor", "j", "quill", "now"]
    segmenter = Segmenter(TextTokenizer.train(words * 3, 400), 6, language)
    segmenter.feed(f"We ask {name} Quill. Now")
    segmenter.close()
    assert [len(segment.tokens) for segment in segmenter.segments] == [4, 1]


def test_tracks_lag_by_one_and_mtp_targets_stay_in_their_sequence():
    one = Sentence(np.array([5, 6, 7]), [20, 21], 1, np.ones(2), np.array([0, 0, 1]))
    row = pack_tracks([one, Sentence(np.array([8]), [22], 2, np.ones(2))], TrackLayout(9, 2), 9)
    assert row.speech[1:5].tolist() == [9, 5, 6, 7]
    assert row.text.tolist() == [-1, 20, 21, -1, -1, -1, 22, -1, -1]
    assert row.targets.tolist() == [-1, 5, 6, 7, 9, -1, 8, 9, -1]
    assert row.text_targets[1:5].tolist() == [[20, 21], [20, 21], [21, 0], [-1, -1]]
    for ahead, wanted in {1: [6, 7, 9, 9], 2: [7, 9], 5: []}.items():
        targets, mask = mtp_targets(jax.tree.map(lambda x: x[None], row), ahead)
        assert targets[mask].tolist() == wanted


@given(st.text("dore .!你好ー \n", max_size=60), st.lists(st.integers(0, 60)), st.integers(1, 9))
def test_segments_hold_all_tokens_however_the_text_is_cut(text, cuts, limit):
    tokenizer = TextTokenizer(TEXT._bpe)

    def segments(pieces):
        segmenter = Segmenter(tokenizer, limit)
        for piece in pieces:
            segmenter.feed(piece)
        segmenter.close()
        return list(segmenter.segments)

    cuts, whole = [0, *sorted(cuts), 60], segments([text])
    assert segments(text[a:b] for a, b in itertools.pairwise(cuts)) == whole
    assert [token for each in whole for token in each.tokens] == text_tokens(tokenizer, text)
    assert all(each.ended and 0 < len(each.tokens) <= limit for each in whole)
