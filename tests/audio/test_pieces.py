import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.audio.timebase import in_pieces


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 5), st.integers(0, 4))
def test_pieces_hold_the_whole_stream(lengths, step, overlap):
    stream = np.arange(sum(lengths))
    first, *rest = in_pieces(np.split(stream, np.cumsum(lengths)), step + overlap, overlap)
    np.testing.assert_array_equal(np.concatenate([first, *(x[overlap:] for x in rest)]), stream)
    assert [len(x) == step + overlap for x in (first, *rest)] == [True] * len(rest) + [False]
