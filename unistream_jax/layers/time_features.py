"""Sinusoids of a flow's time."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Mean flow differentiates by time, and the usual features of 1000 t would swamp its target.
FASTEST_RADIANS = 16.0


def time_features(t: Float[Array, "*batch 1"], count: int) -> Float[Array, "*batch count"]:
    """All are 0 at t = 0, so an interval's embedding vanishes where r = t."""
    angles = t * np.geomspace(0.5, FASTEST_RADIANS, count // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles) - 1], axis=-1)
