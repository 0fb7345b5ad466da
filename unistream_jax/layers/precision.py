"""The type that layers compute in. Trained parameters stay fp32."""

import jax
import jax.numpy as jnp


def compute_dtype(precision: str = "auto") -> jnp.dtype:
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)
