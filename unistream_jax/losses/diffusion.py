"""Losses on the diffusion head's prediction."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.losses.term import Term, assert_shape, masked_term


def diffusion_loss(
    prediction: Float[Array, "*frames draws latent"],
    target: Float[Array, "*frames #draws latent"],
    mask: Bool[Array, "*frames"],
) -> Term:
    """Returns the squared error in fp32, averaged over a frame's noise draws and dimensions."""
    *frames, draws, latent = prediction.shape
    assert_shape((*frames, {1, draws}, latent), target)
    error = prediction.astype(jnp.float32) - target.astype(jnp.float32)
    return masked_term(jnp.mean(error * error, axis=(-2, -1)), mask)


def velocity_distillation(
    student: Float[Array, "*frames draws latent"],
    teacher: Float[Array, "*frames draws latent"],
    mask: Bool[Array, "*frames"],
) -> Term:
    """Returns the squared error between two heads' velocities. The teacher gets no gradient.

    Both heads must have seen the same noisy latents and times.
    """
    assert_shape(student.shape, teacher)
    return diffusion_loss(student, jax.lax.stop_gradient(teacher), mask)
