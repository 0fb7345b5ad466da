"""Losses that train codecs and speech tokenizers, and CycleCodec's three cycle losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from unistream_jax.layers.quantizers import code_shares, perplexity
from unistream_jax.losses.term import Mask, Term, assert_shape, masked_term, row_means

Frames = Float[Array, "rows frames values"]  # Log-mel frames or code vectors.
Vectors = Float[Array, "rows width"]  # Speaker vectors.
RowMask = Bool[Array, " rows"]


def mel_loss(fake: Frames, real: Frames) -> Term:
    """Returns the L1 distance between two sets of log-mel frames."""
    assert_shape(real.shape, fake)
    return row_means(jnp.abs(fake - real))


def vq_loss(inputs: Frames, chosen: Frames, commitment: float = 0.25) -> Term:
    """Returns VQ-VAE's codebook loss, plus `commitment` times its commitment loss."""
    assert_shape(inputs.shape, chosen)
    fixed = jax.lax.stop_gradient
    return row_means((chosen - fixed(inputs)) ** 2 + commitment * (inputs - fixed(chosen)) ** 2)


def code_perplexity(codes: Int[Array, "*batch"], size: int) -> Term:
    """Returns the perplexity of a batch's codes, which has no gradient and is only logged."""
    return Term(perplexity(code_shares(codes, size)), jnp.ones(()))


def unit(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Returns the vectors at unit L2 norm."""
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-8)


def segment_consistency(speaker: Vectors, other_crop: Vectors) -> Term:
    """Returns 1 - cos between two crops of one utterance. The second gets no gradient."""
    return speaker_swap_loss(speaker, other_crop, jnp.ones(len(speaker), bool))


def speaker_contrast(
    vectors: Vectors, speakers: Int[Array, " rows"], temperature: float = 0.1
) -> Term:
    """Returns the supervised contrastive loss, over the rows whose speaker has another row."""
    assert_shape((len(vectors),), speakers)
    others = ~jnp.eye(len(speakers), dtype=bool)
    same = (speakers[:, None] == speakers) & others
    scores = jnp.where(others, unit(vectors) @ unit(vectors).T / temperature, -1e9)
    nll = jnp.where(same, -jax.nn.log_softmax(scores), 0)
    return masked_term(nll.sum(axis=1) / jnp.maximum(same.sum(axis=1), 1), same.any(axis=1))


def swap_partners(
    speakers: Int[Array, " rows"], key: PRNGKeyArray
) -> tuple[Int[Array, " rows"], RowMask]:
    """Returns a permutation of the rows, and where it changes the speaker.

    That is everywhere, unless one speaker has more than half of the rows.
    """
    ranks = jax.vmap(lambda speaker: jax.random.bits(jax.random.fold_in(key, speaker)))(speakers)
    order = jnp.lexsort((speakers, ranks))
    largest_group = jnp.max(jnp.sum(speakers[:, None] == speakers, axis=1))
    partners = jnp.zeros_like(order).at[order].set(jnp.roll(order, largest_group))
    return partners, jnp.take(speakers, partners) != speakers


def speaker_swap_loss(swapped: Vectors, target: Vectors, mask: RowMask) -> Term:
    """Returns 1 - cos between the speaker vectors of converted speech and of its target."""
    assert_shape(target.shape, swapped)
    return masked_term(1 - jnp.sum(unit(swapped) * unit(jax.lax.stop_gradient(target)), -1), mask)


def content_swap_loss(swapped: Frames, source: Frames, mask: RowMask) -> Term:
    """Returns the MSE between the code vectors of converted speech and of its source."""
    assert_shape(source.shape, swapped)
    return masked_term(jnp.mean((swapped - jax.lax.stop_gradient(source)) ** 2, (1, 2)), mask)


def cycle_mel_loss(cycled: Frames, source: Frames, mask: RowMask) -> Term:
    """Returns the L1 distance between speech that was converted and back, and its source."""
    assert_shape(source.shape, cycled)
    return masked_term(jnp.mean(jnp.abs(cycled - source), (1, 2)), mask)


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
