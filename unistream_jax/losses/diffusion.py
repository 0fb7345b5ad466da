"""Losses on the diffusion head's prediction."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.losses.term import Term, masked_term


def diffusion_loss(
    prediction: Float[Array, "*frames draws latent"],
    target: Float[Array, "*frames #draws latent"],
    mask: Bool[Array, "*frames"],
) -> Term:
    """Squared error in fp32, averaged over a frame's noise draws and dimensions."""
    error = prediction.astype(jnp.float32) - target.astype(jnp.float32)
    return masked_term(jnp.mean(error * error, axis=(-2, -1)), mask)


def velocity_distillation(
    student: Float[Array, "*frames draws latent"],
    teacher: Float[Array, "*frames draws latent"],
    mask: Bool[Array, "*frames"],
) -> Term:
    """Both heads must have seen the same noisy latents and times. The teacher gets no gradient."""
    return diffusion_loss(student, jax.lax.stop_gradient(teacher), mask)
