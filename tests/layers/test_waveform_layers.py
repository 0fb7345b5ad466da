import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.toys import random_weights
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.layers.norm import LocalGroupNorm
from unistream_jax.layers.normed_conv import (
    SINGULAR,
    Conv,
    convolve_transposed,
    refreshed_singular_vectors,
)
from unistream_jax.layers.quantizers import (
    VectorQuantizer,
    finite_scalar_quantize,
    restart_dead_codes,
)
from unistream_jax.serving.mel_player import MelPlayer
from unistream_jax.speech.vocoder import Vocoder, VocoderConfig

RNG = np.random.default_rng(0)


def test_a_transposed_convolution_adds_the_kernel_at_every_stride():
    x, kernel, wanted = RNG.normal(size=(1, 6, 2)), RNG.normal(size=(11, 2, 3)), np.zeros((40, 3))
    for step in range(6):
        wanted[5 * step : 5 * step + 11] += x[0, step] @ kernel
    np.testing.assert_allclose(convolve_transposed(x, kernel, 5)[0], wanted, atol=1e-5)


def test_power_iteration_gives_the_kernel_a_largest_singular_value_of_one():
    conv, x = Conv(6, 1, spectral=True), jnp.eye(9)[None]
    params = conv.init(jax.random.key(0), x)["params"]
    for _ in range(50):
        params[SINGULAR] = refreshed_singular_vectors(params)[SINGULAR]
    assert np.linalg.norm(conv.apply({"params": params}, x)[0], 2) == pytest.approx(1, abs=1e-3)


def test_a_window_that_covers_the_clip_gives_group_norm():
    x, mask = RNG.normal(2, 3, (2, 20, 32)).astype("f"), np.ones((2, 5), bool)
    found, _ = LocalGroupNorm(radius=4).init_with_output(jax.random.key(0), x, mask)
    wanted = jax.nn.standardize(x.reshape(2, 20, 2, 16), axis=(1, 3), epsilon=1e-6)
    np.testing.assert_allclose(found, wanted.reshape(x.shape), atol=1e-4)


def test_a_collapsed_codebook_recovers_and_gradients_pass_straight_through():
    quantizer, data = VectorQuantizer(32, 4), RNG.normal(size=(400, 4)).astype(np.float32)
    params = {"codebook": np.full((32, 4), 50.0, np.float32), "usage": np.ones(32, np.float32)}

    def step(params, key):
        codes = quantizer.apply({"params": params}, data).codes
        return restart_dead_codes(params, data, codes, key), (
            jnp.bincount(codes, length=32) > 0
        ).sum()

    params, used = jax.lax.scan(step, params, jax.random.split(jax.random.key(0), 320))
    assert used[0] == used[100] == 1 and used[-1] > 28
    gradient = jax.grad(lambda x: quantizer.apply({"params": params}, x).vectors.sum())(data)
    np.testing.assert_array_equal(gradient, 1)


def test_the_first_restart_fills_the_codebook_from_the_data():
    data = RNG.normal(size=(40, 4)).astype(np.float32)
    params = VectorQuantizer(32, 4).init(jax.random.key(0), data)["params"]
    codebook = restart_dead_codes(params, data, np.zeros(40, int), jax.random.key(0))["codebook"]
    assert len({*map(tuple, np.asarray(codebook))} & {*map(tuple, data)}) == 32


def test_fsq_numbers_every_combination_once():
    grid = np.stack(np.meshgrid(*[[-2.0, 0.1, 2.0]] * 3), -1).reshape(-1, 3)
    values, codes = finite_scalar_quantize(grid)
    assert sorted(codes.tolist()) == list(range(27))
    np.testing.assert_array_equal(values, np.round(grid / 2))
    assert jax.grad(lambda x: finite_scalar_quantize(x)[0].sum())(grid).all()


def test_the_vocoder_streams_as_it_runs_whole():
    vocoder = Vocoder(VocoderConfig(32, (16, 20), (3,), (1, 3)))
    params = random_weights(vocoder.config.init_params)
    mel = RNG.uniform(0, 3, (23, 80)).astype("f")
    whole = jax.jit(lambda: apply_streaming(vocoder, "__call__", params, {}, mel[None])[0][0])()
    player = MelPlayer.by_vocoder(vocoder, params, size=3)
    pieces = [*map(player.feed, np.split(mel, [1, 1, 9])), player.close()]
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=1e-5)
    assert whole.std() > 0.01
