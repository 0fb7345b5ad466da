import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.audio.mel import ln_mel
from unistream_jax.losses import adversarial, codec

PARTNERS = jax.jit(codec.swap_partners)


@given(st.lists(st.integers(0, 4), min_size=8, max_size=8), st.integers(0, 99))
def test_partners_are_a_permutation_that_changes_every_speaker_if_one_can(speakers, seed):
    speakers = np.array(speakers)
    partners, differ = jax.device_get(PARTNERS(speakers, jax.random.key(seed)))
    assert sorted(partners) == list(range(8))
    np.testing.assert_array_equal(differ, speakers[partners] != speakers)
    assert differ.all() == (np.bincount(speakers).max() <= 4)


def test_contrast_leaves_out_the_anchor_and_rows_without_a_positive():
    vectors = np.array([[1.0, 0], [3, 0], [0, 2]])
    term = codec.speaker_contrast(vectors, np.array([7, 7, 1]), temperature=0.5)
    assert term.weight == 2 and term.mean == pytest.approx(np.log(1 + np.exp(-2)), rel=1e-4)


def test_the_vq_loss_moves_the_code_four_times_as_much_as_the_input():
    both = np.ones((1, 1, 2), "f"), np.zeros((1, 1, 2), "f")
    inputs, chosen = jax.grad(lambda *x: codec.vq_loss(*x).mean, (0, 1))(*both)
    np.testing.assert_allclose(chosen, -4 * inputs)
    assert codec.vq_loss(*both).mean == 1.25


def test_gan_losses_sum_over_discriminators_and_layers():
    def outputs(score):
        return [[np.full((3, 4), 2 * score), np.full((3, 2), score)]] * 2

    assert adversarial.discriminator_loss(outputs(1.0), outputs(0.0)).mean == 0
    assert adversarial.discriminator_loss(outputs(0.5), outputs(0.5)).mean == 1
    assert adversarial.generator_loss(outputs(0.0)).mean == 2
    assert adversarial.feature_matching(outputs(1.0), outputs(0.0)).mean == 6


def test_the_mel_of_the_loss_is_hifi_gans():
    filters = pytest.importorskip("librosa.filters").mel(sr=24000, n_fft=1024, n_mels=80)
    audio = np.random.default_rng(0).normal(0, 0.1, 4000).astype("f")
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(audio, 392, "reflect"), 1024)[::240]
    wanted = np.log(np.abs(np.fft.rfft(windows * np.hanning(1025)[:-1])) @ filters.T)
    np.testing.assert_allclose(ln_mel(audio[None], 1024, 240)[0], wanted, atol=1e-3)
