"""`label` knows no system, so it computes the paper's blocks itself. The two must agree."""

from hypothesis import given, settings
from hypothesis import strategies as st

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, frames_until
from unistream_jax.corpus.labeller import Filters
from unistream_jax.data.labels import Label
from unistream_jax.data.utterance import Word
from unistream_jax.errors import Rejected
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.layouts import AsrLayout, SpecialTokens, TimeAlignedLayout, Vocabulary


def rejection(check):
    try:
        check()
    except Rejected as reason:
        return str(reason)
    return None


@settings(max_examples=1000)
@given(
    st.integers(1, 40),
    st.lists(st.floats(0, 1.1), max_size=14),
    st.integers(1, 8),
    st.integers(1, 30),
)
def test_the_filter_rejects_what_the_layouts_reject(frames, shares, max_words, max_frames):
    seconds = frames * FRAME_SAMPLES / SAMPLE_RATE
    words = tuple(Word("a", 0, share * seconds) for share in sorted(shares))
    label = Label("u", "s", frames * FRAME_SAMPLES, words)
    blocks = [[0]] * len(words), [frames_until(word.end, frames) for word in words], frames
    vocab = Vocabulary(SpecialTokens(), TextTokenizer.empty())

    def build():
        AsrLayout(max_block_tokens=max_words).build(vocab.special_tokens, *blocks)
        TimeAlignedLayout(max_block_frames=max_frames).build(vocab, *blocks)

    filters = Filters(max_block_frames=max_frames, max_block_words=max_words)
    assert rejection(lambda: filters.check_blocks(label)) == rejection(build)
