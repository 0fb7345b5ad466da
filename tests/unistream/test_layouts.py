from collections import deque
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.data.packing import NO_TARGET
from unistream_jax.errors import Rejected
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.layouts import (
    AsrLayout,
    FixedRatioLayout,
    Kind,
    SpecialTokens,
    TimeAlignedLayout,
    Vocabulary,
)

SPECIAL = SpecialTokens.after(26)
VOCAB = Vocabulary(SPECIAL, TextTokenizer.of_size(26))
SYMBOLS = {
    "eos": "$",
    "listen_start": "(",
    "listen_end": ")",
    "speech_start": "<",
    "speech_end": ">",
    "frame": ".",
    "chunk_end": ";",
    "asr_task": "A",
    "tts_task": "T",
    "lookahead": "|",
    "input_end": "!",
}
NAMES = {id: SYMBOLS[name] for name, id in asdict(SPECIAL).items()} | {NO_TARGET: " "}


def words(text):
    return [[ord(letter) - ord("a") for letter in word] for word in text.split()]


def picture(sequence):
    """The inputs, and under each what it must predict."""
    rows = sequence.tokens, sequence.targets
    return tuple("".join(NAMES.get(t) or chr(ord("a") + t) for t in row) for row in rows)


def test_asr_gives_a_word_to_the_step_in_which_it_ends():
    assert picture(AsrLayout().build(SPECIAL, words("ab c d e"), [4, 5, 8, 13], 13)) == (
        "A(.......)ab;(....)cd;(..!e$",
        "         ab;      cd;    e$ ",
    )


def test_asr_closes_with_an_empty_block_when_the_audio_fills_the_last_one():
    assert picture(AsrLayout().build(SPECIAL, words("a"), [7], 7))[0] == "A(.......);(!a$"
    assert picture(AsrLayout().build(SPECIAL, [], [], 2))[0] == "A(..!$"


def test_time_aligned_repeats_lookahead_words_and_supervises_each_stop():
    sequence = TimeAlignedLayout().build(VOCAB, words("a bb c d e"), [1, 3, 4, 5, 6], 8, 2)
    assert picture(sequence) == (
        "T<..>abb|cd<...>cd|e<..>e|<...>",
        "           ...>     ..>   ...> ",
    )
    assert sequence.spoken == [1, 1, 2, 3, 4, NO_TARGET, NO_TARGET, NO_TARGET]
    assert sequence.prefix == 5 and sequence.kinds[2:4] == [Kind.VOICE] * 2


def test_padded_blocks_have_one_shape_to_the_end_of_the_text():
    def inputs(text):
        count = len(text.split())
        layout = TimeAlignedLayout(pad_blocks=True)
        return picture(layout.build(VOCAB, words(text), range(1, count + 1), count))[0]

    assert inputs("a b c") == "Tab|c!<..>c!|!!<.>"
    assert inputs("a b c d") == "Tab|cd<..>cd|!!<..>"


def test_the_unconditional_branch_has_the_same_frames_and_no_stop_loss():
    sequence = TimeAlignedLayout().build(VOCAB, words("a b c"), [1, 3, 4], 5, with_text=False)
    assert picture(sequence) == ("T<...><..>", " " * 10)


def test_fixed_ratio_ignores_words_and_supervises_the_last_stop_only():
    assert picture(FixedRatioLayout().build(VOCAB, words("abc defg"), [1, 2], 9)) == (
        "Tabcde<......>fg!<...>",
        "                 ...> ",
    )


def test_the_papers_limits_are_32_frames_and_32_tokens():
    TimeAlignedLayout().build(VOCAB, words("a b c"), [1, 32, 33], 33)
    with pytest.raises(Rejected, match="over 32 frames"):
        TimeAlignedLayout().build(VOCAB, words("a b c"), [1, 33, 34], 34)
    AsrLayout().build(SPECIAL, words("a" * 32), [1], 9)
    with pytest.raises(Rejected, match="over 32 tokens"):
        AsrLayout().build(SPECIAL, words("a" * 33), [1], 9)
    with pytest.raises(Rejected, match="ends before its text"):
        FixedRatioLayout().build(VOCAB, words("abcde"), [1], 6)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 5), st.integers(0, 4))
def test_every_frame_and_word_appears_once_and_no_word_comes_early(gaps, step, lookahead):
    ends = (1 + np.cumsum(gaps)).tolist()
    text, frames = [[i] for i in range(len(ends))], ends[-1] + len(ends)
    asr = AsrLayout(step, lookahead).build(SPECIAL, text, ends, frames)
    frames_read = np.cumsum(np.equal(asr.kinds, Kind.SPEECH))
    assert frames_read[-1] == frames
    assert [token for token in asr.tokens if token < 26] == list(range(len(ends)))
    for word, end in enumerate(ends):
        delay = frames_read[asr.tokens.index(word)] - end
        assert min(lookahead, frames - end) <= delay < step + lookahead

    layout = TimeAlignedLayout(words=step, lookahead=lookahead, max_block_frames=99)
    inputs, _ = picture(layout.build(VOCAB, text, ends, frames))
    assert inputs.count(".") == frames and "<>" not in inputs


@pytest.mark.parametrize("layout", [TimeAlignedLayout(), FixedRatioLayout()])
@given(lengths=st.lists(st.integers(1, 7), min_size=1, max_size=12))
def test_words_that_arrive_one_by_one_make_the_same_blocks(layout, lengths):
    text = [[i] * length for i, length in enumerate(lengths)]

    def walk(arrivals):
        pending, blocks = deque(), []
        for arrived, closed in arrivals:
            pending.extend(arrived)
            while not (blocks and blocks[-1].last) and (
                block := layout.take_block(VOCAB, pending, closed)
            ):
                blocks.append(block)
        return blocks

    assert walk([*(([word], False) for word in text), ([], True)]) == walk([(text, True)])
