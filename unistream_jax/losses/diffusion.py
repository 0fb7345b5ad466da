"""Losses on the diffusion head's prediction."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from unistream_jax.losses.term import Mask, Term, assert_shape, masked_term

Draws = Float[Array, "*batch draws latent"]  # For each frame, one latent for each noise draw.


def diffusion_loss(
    prediction: Draws, target: Float[Array, "*batch #draws latent"], mask: Mask
) -> Term:
    """Returns the squared error in fp32, averaged over a frame's noise draws and dimensions."""
    *batch, draws, latent = prediction.shape
    assert_shape((*batch, {1, draws}, latent), target)
    error = prediction.astype(jnp.float32) - target.astype(jnp.float32)
    return masked_term(jnp.mean(error * error, axis=(-2, -1)), mask)


def velocity_distillation(student: Draws, teacher: Draws, mask: Mask) -> Term:
    """Returns the squared error between two heads' velocities. The teacher gets no gradient.

    Both heads must have seen the same noisy latents and times.
    """
    assert_shape(student.shape, teacher)
    return diffusion_loss(student, jax.lax.stop_gradient(teacher), mask)
