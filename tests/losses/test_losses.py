import itertools
from math import exp, log

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from unistream_jax.losses.codec import absolute_error, ctc_loss, latent_kl
from unistream_jax.losses.diffusion import diffusion_loss, velocity_distillation
from unistream_jax.losses.term import sum_over_chunks
from unistream_jax.losses.tokens import (
    asr_cross_entropy,
    asr_distillation,
    stop_cross_entropy,
    stop_distillation,
    token_errors,
)

MASK = jnp.array([True, True, False])
P = jnp.log(jnp.array([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7], [0.9, 0.05, 0.05]])) + 3
Q = jnp.log(jnp.array([[0.25, 0.25, 0.5], [0.1, 0.2, 0.7], [0.1, 0.1, 0.8]])) - 1
STOP = jnp.log(jnp.array([[0.8, 0.2], [0.4, 0.6], [0.5, 0.5]]))
EVEN = jnp.zeros((3, 2))
LATENTS = jnp.array([[[1.0, 2], [3, 4]], [[0, 0], [0, 2]], [[9, 9], [9, 9]]])


@pytest.mark.parametrize(
    ("term", "total"),
    [
        (asr_cross_entropy(P, jnp.array([1, 2, 1]), MASK), -log(0.25) - log(0.7)),
        (token_errors(P, jnp.array([1, 2, 1]), MASK), 1),
        (asr_distillation(P, Q, MASK), 0.25 * log(0.25 / 0.5) + 0.5 * log(0.5 / 0.25)),
        (stop_cross_entropy(STOP, jnp.array([False, True, True]), MASK), -log(0.8) - log(0.6)),
        # The teacher comes first in the KL; the other order gives 0.2129.
        (stop_distillation(STOP, EVEN, MASK), 0.5 * log(0.25 / 0.16) + 0.5 * log(0.25 / 0.24)),
        (diffusion_loss(LATENTS, jnp.ones((3, 1, 2)), MASK), (0 + 1 + 4 + 9) / 4 + 1),
        (velocity_distillation(LATENTS, 2 * LATENTS, MASK), (1 + 4 + 9 + 16) / 4 + 1),
        (absolute_error(LATENTS[:, 0], LATENTS[:, 1], MASK), 2 + 1),
        (latent_kl(LATENTS[:, 1], MASK), (9 + 16) / 4 + 1),
    ],
)
def test_values_worked_out_by_hand(term, total):
    assert (float(term.total), float(term.weight)) == pytest.approx((total, 2), abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "student", "teacher"),
    [
        (asr_distillation, P, Q),
        (stop_distillation, STOP, EVEN),
        (velocity_distillation, LATENTS, 2 * LATENTS),
    ],
)
def test_only_the_student_gets_a_gradient(loss, student, teacher):
    gradients = jax.grad(lambda *pair: loss(*pair, MASK).total, (0, 1))(student, teacher)
    assert gradients[0][0].any() and not gradients[0][2].any() and not gradients[1].any()


def test_nothing_supervised_gives_zero():
    assert asr_cross_entropy(P, jnp.zeros(3, int), jnp.zeros(3, bool)).mean == 0


def test_ctc_sums_every_path_and_leaves_out_impossible_rows():
    log_probs = np.array(jax.nn.log_softmax(P))
    likelihood = sum(
        exp(log_probs[range(3), path].sum())
        for path in itertools.product(range(3), repeat=3)
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == [1, 2]
    )
    labels = jnp.array([[1, 2, 0], [1, 1, 2]])
    term = ctc_loss(jnp.stack([P, P]), labels, jnp.array([2, 3]), jnp.ones(2, bool))
    assert (float(term.total), float(term.weight)) == pytest.approx((-log(likelihood), 3))


@pytest.mark.parametrize("size", [1, 3, 7])
def test_chunks_change_neither_value_nor_gradient(size):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(2, 7, 4)), rng.normal(size=(4, 9))
    targets, mask = rng.integers(9, size=(2, 7)), rng.random((2, 7)) < 0.7

    def terms(table, chunk):
        return {"ce": asr_cross_entropy(chunk[0] @ table, *chunk[1:])}

    def chunked(table):
        return sum_over_chunks(lambda c: terms(table, c), (hidden, targets, mask), size)["ce"].mean

    whole = jax.value_and_grad(lambda t: terms(t, (hidden, targets, mask))["ce"].mean)(table)
    for found, wanted in zip(jax.value_and_grad(chunked)(table), whole, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
