"""A codec's losses on spectra, codes and speaker vectors, and CycleCodec's three cycle losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from unistream_jax.losses.term import Term, masked_term, row_means


def mel_loss(
    made: Float[Array, "rows frames bins"], real: Float[Array, "rows frames bins"]
) -> Term:
    return row_means(jnp.abs(made - real))


def vq_loss(
    inputs: Float[Array, "rows frames width"],
    chosen: Float[Array, "rows frames width"],
    commitment: float = 0.25,
) -> Term:
    """Draws each chosen code to its input, and more gently the input to its code."""
    fixed = jax.lax.stop_gradient
    return row_means((chosen - fixed(inputs)) ** 2 + commitment * (inputs - fixed(chosen)) ** 2)


def unit(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-8)


def segment_consistency(
    speaker: Float[Array, "rows width"], other_crop: Float[Array, "rows width"]
) -> Term:
    """1 - cos between two crops of one utterance. The second gets no gradient."""
    return speaker_swap_loss(speaker, other_crop, jnp.ones(len(speaker), bool))


def speaker_contrast(
    vectors: Float[Array, "rows width"], speakers: Int[Array, " rows"], temperature: float = 0.1
) -> Term:
    """The supervised contrastive loss, over the rows whose speaker has another row."""
    others = ~jnp.eye(len(speakers), dtype=bool)
    same = (speakers[:, None] == speakers) & others
    scores = jnp.where(others, unit(vectors) @ unit(vectors).T / temperature, -1e9)
    nll = jnp.where(same, -jax.nn.log_softmax(scores), 0)
    return masked_term(nll.sum(axis=1) / jnp.maximum(same.sum(axis=1), 1), same.any(axis=1))


def swap_partners(
    speakers: Int[Array, " rows"], key: PRNGKeyArray
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """A permutation of the rows, and where it changes the speaker.

    That is everywhere, unless one speaker has more than half of the rows.
    """
    ranks = jax.vmap(lambda speaker: jax.random.bits(jax.random.fold_in(key, speaker)))(speakers)
    order = jnp.lexsort((speakers, ranks))
    largest_group = jnp.max(jnp.sum(speakers[:, None] == speakers, axis=1))
    partners = jnp.zeros_like(order).at[order].set(jnp.roll(order, largest_group))
    return partners, jnp.take(speakers, partners) != speakers


def speaker_swap_loss(
    swapped: Float[Array, "rows width"],
    target: Float[Array, "rows width"],
    mask: Bool[Array, " rows"],
) -> Term:
    """1 - cos between the speaker heard in converted speech and the one asked for."""
    return masked_term(1 - jnp.sum(unit(swapped) * unit(jax.lax.stop_gradient(target)), -1), mask)


def content_swap_loss(
    swapped: Float[Array, "rows frames width"],
    source: Float[Array, "rows frames width"],
    mask: Bool[Array, " rows"],
) -> Term:
    """Mean squared difference between the code vectors of converted speech and of its source."""
    return masked_term(jnp.mean((swapped - jax.lax.stop_gradient(source)) ** 2, (1, 2)), mask)


def cycle_mel_loss(
    cycled: Float[Array, "rows frames bins"],
    source: Float[Array, "rows frames bins"],
    mask: Bool[Array, " rows"],
) -> Term:
    """L1 between log-mel frames of speech that was converted and back, and of its source."""
    return masked_term(jnp.mean(jnp.abs(cycled - source), (1, 2)), mask)
