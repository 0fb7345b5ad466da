"""Losses that train a speech tokenizer."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from unistream_jax.losses.term import Mask, Term, assert_shape, masked_term


def absolute_error(
    prediction: Float[Array, "*batch values"], target: Float[Array, "*batch values"], mask: Mask
) -> Term:
    """Returns the L1 error, averaged over each frame's values."""
    assert_shape(prediction.shape, target)
    return masked_term(jnp.mean(jnp.abs(prediction.astype(jnp.float32) - target), axis=-1), mask)


def latent_kl(mean: Float[Array, "*batch latent"], mask: Mask) -> Term:
    """Returns the KL to a unit Gaussian per dimension, less the constant of a fixed variance."""
    return masked_term(0.5 * jnp.mean(jnp.square(mean.astype(jnp.float32)), axis=-1), mask)


def ctc_loss(
    logits: Float[Array, "batch frames classes"],
    labels: Int[Array, "batch tokens"],
    counts: Int[Array, " batch"],
    mask: Bool[Array, " batch"],
) -> Term:
    """Returns the CTC loss per frame. Class 0 is the blank.

    Rows with more labels than their frames can hold are left out.
    """
    import optax  # Late: it is slow to import, and every command that loads a model comes here.

    assert_shape(logits.shape[:1], counts, mask)
    frames = logits.shape[1]
    padding = jnp.arange(labels.shape[1]) >= counts[:, None]
    repeats = jnp.sum((labels[:, 1:] == labels[:, :-1]) & ~padding[:, 1:], axis=1)
    losses = optax.ctc_loss(
        logits.astype(jnp.float32), jnp.zeros(logits.shape[:2]), labels, padding.astype(jnp.float32)
    )
    rows = masked_term(losses, mask & (counts + repeats <= frames))
    return Term(rows.total, rows.weight * frames)
