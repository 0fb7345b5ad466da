import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.toys import random_weights
from unistream_jax.layers.attention import packed_visibility
from unistream_jax.layers.causal_conv import ConvBlock, DepthwiseConv, StridedConv, apply_streaming
from unistream_jax.layers.transformer import Transformer, TransformerConfig, empty_cache

CONVOLUTIONS = [DepthwiseConv(1), DepthwiseConv(7), ConvBlock(4), StridedConv(5, 2, spans=3)]


@pytest.mark.parametrize("layer", CONVOLUTIONS)
@pytest.mark.parametrize("cuts", [[2, 4, 6, 8, 10], [2, 10], [6]])
def test_streaming_convolution_equals_offline(layer, cuts):
    x = np.random.default_rng(0).normal(size=(2, 12, 3)).astype(np.float32)
    params = random_weights(lambda key: layer.init(key, x)["params"])
    run = jax.jit(functools.partial(apply_streaming, layer, "__call__", params))
    state, pieces = {}, []
    for piece in np.split(x, cuts, axis=1):
        output, state = run(state, piece)
        pieces.append(output)
    chex.assert_trees_all_close(np.concatenate(pieces, axis=1), run({}, x)[0], atol=1e-5)


WINDOW, PREFIX, LENGTH = 5, 3, 40
CONFIG = TransformerConfig(layers=2, width=32, heads=4, kv_heads=2, hidden=48)
TRANSFORMER = Transformer(CONFIG)
INPUTS = np.random.default_rng(0).normal(size=(2, LENGTH, 32)).astype(np.float32)
POSITIONS = np.tile(np.arange(LENGTH), (2, 1))
MASK = packed_visibility(POSITIONS, 0 * POSITIONS, 0 * POSITIONS + PREFIX, WINDOW)
PARAMS = random_weights(lambda key: TRANSFORMER.init(key, INPUTS, MASK))
forward = jax.jit(lambda x: TRANSFORMER.apply(PARAMS, x, MASK))


@pytest.mark.parametrize("seed", range(3))
def test_a_small_cache_equals_teacher_forcing_for_any_chunks(seed):
    rng, width = np.random.default_rng(seed), 4
    extend = jax.jit(functools.partial(TRANSFORMER.apply, PARAMS, method="extend", window=WINDOW))
    cache = empty_cache(CONFIG, jnp.full(2, PREFIX), PREFIX + WINDOW + width, jnp.float32)
    padded, expected = np.pad(INPUTS, ((0, 0), (0, width), (0, 0))), np.array(forward(INPUTS))
    done = np.zeros(2, int)
    while done.min() < LENGTH:
        counts = np.minimum(rng.integers(width + 1, size=2), LENGTH - done)
        chunk = np.stack([padded[row, done[row] :][:width] for row in range(2)])
        hidden, cache = extend(chunk, counts, cache)
        for row, count in enumerate(counts):
            wanted = expected[row, done[row] :][:count]
            np.testing.assert_allclose(np.array(hidden)[row, :count], wanted, atol=1e-4)
        done += counts


def test_an_input_reaches_only_later_positions_within_the_window_unless_it_is_prefix():
    def reached(position):
        changed = INPUTS.copy()
        changed[:, position] += 1
        return np.flatnonzero(np.any(forward(changed) != forward(INPUTS), axis=(0, 2))).tolist()

    assert reached(10) == list(range(10, 10 + 2 * (WINDOW - 1) + 1))  # Two layers.
    assert reached(1) == list(range(1, LENGTH))


def test_an_endless_stream_sees_the_prefix_at_a_fixed_distance():
    steady = np.concatenate([INPUTS[:, :PREFIX], np.ones_like(INPUTS[:, PREFIX:])], axis=1)
    hidden = forward(steady)
    np.testing.assert_allclose(hidden[:, 20], hidden[:, -1], atol=1e-4)
