import functools

import chex
import jax
import numpy as np
import pytest

from tests.toys import SPECTRAL, random_weights
from unistream_jax.audio.mel import clip_mel_magnitudes, compress
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.speech.spectral import principal_components

TOKENIZER = SPECTRAL.module()
PARAMS = random_weights(SPECTRAL.init_params)
run = jax.jit(functools.partial(apply_streaming, TOKENIZER), static_argnums=0)
RNG = np.random.default_rng(0)
INPUTS = {
    "encode": RNG.normal(0, 0.05, (2, 7 * 3200)).astype(np.float32),
    "decode": RNG.normal(0, 0.3, (2, 7, 64)).astype(np.float32),
}


@pytest.mark.parametrize("method", INPUTS)
@pytest.mark.parametrize("cuts", [[1, 2, 3, 4, 5, 6], [3, 4]])
@pytest.mark.slow
def test_streaming_equals_offline(method, cuts):
    inputs, state, pieces = INPUTS[method], {}, []
    for piece in np.split(inputs, np.array(cuts) * inputs.shape[1] // 7, axis=1):
        output, state = run(method, PARAMS, state, piece)
        pieces.append(output)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *pieces)
    chex.assert_trees_all_close((joined, state), run(method, PARAMS, {}, inputs), atol=1e-3)


@pytest.mark.parametrize("method", INPUTS)
def test_future_input_never_changes_past_output(method):
    changed = INPUTS[method].copy()
    changed[:, 4 * changed.shape[1] // 7 :] *= -2
    before, after = (run(method, PARAMS, {}, x)[0] for x in (INPUTS[method], changed))
    for a, b in zip(before, after, strict=True):
        past = 4 * a.shape[1] // 7
        assert np.array_equal(a[:, :past], b[:, :past]) and not np.array_equal(a, b)


def test_training_and_sessions_compute_the_same_latents():
    log_mel = compress(clip_mel_magnitudes(INPUTS["encode"][0]))[None]
    from_samples, _ = run("encode", PARAMS, {}, INPUTS["encode"][:1])
    chex.assert_trees_all_close(run("encode_mel", PARAMS, {}, log_mel)[0], from_samples, atol=1e-4)


def test_the_starting_weights_already_reconstruct_with_unit_latents():
    log_mel = np.concatenate([compress(clip_mel_magnitudes(u.audio)) for u in hum_corpus(40, 0)])
    params = jax.tree.map(np.zeros_like, PARAMS)
    for name, weights in principal_components(log_mel).items():
        params[name] |= weights
    (decoded, latents), _ = run("__call__", params, {}, log_mel[None])
    assert np.std(latents.acoustic) == pytest.approx(1, abs=0.02)
    assert np.std(decoded - log_mel) < 0.15 * np.std(log_mel)
