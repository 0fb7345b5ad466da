"""Matrices as a model that only runs keeps them: by output row, and perhaps in 8 bits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8, Num

_INT8_MAX = 127


def quantized(
    rows: Float[Array, "outputs inputs"],
) -> tuple[Int8[Array, "outputs inputs"], Float[Array, " outputs"]]:
    """Takes NumPy or JAX arrays. The product of the two results is near `rows`."""
    scale = abs(rows).max(axis=1) / _INT8_MAX + 1e-30
    return (rows / scale[:, None]).round().astype("int8"), scale


def times_rows(
    x: Float[Array, "batch inputs"],
    rows: Num[Array, "outputs inputs"],
    scale: Float[Array, " outputs"] | None = None,
) -> Float[Array, "batch outputs"]:
    """In fp32. On a CPU, XLA has fast kernels for narrow types only from two rows of `x` up."""
    on_cpu = jax.default_backend() == "cpu"
    if scale is not None and on_cpu:
        # Those kernels need integers on both sides. Two digits give `x` 15 bits.
        step = jnp.abs(x := x.astype(jnp.float32)).max(axis=1, keepdims=True) / _INT8_MAX + 1e-30
        high = jnp.round(x / step)
        digits = jnp.concatenate([high, jnp.round((x / step - high) * 254)]).astype(jnp.int8)
        sums = jnp.einsum("bi,oi->bo", digits, rows, preferred_element_type=jnp.int32)
        return (sums[: len(x)] + sums[len(x) :] / 254) * step * scale
    kind = rows.dtype if scale is None else jnp.bfloat16
    padded = jnp.pad(x, [(0, int(on_cpu and len(x) == 1 and kind != jnp.float32)), (0, 0)])
    operands = padded.astype(kind), rows.astype(kind)
    y = jnp.einsum("bi,oi->bo", *operands, preferred_element_type=jnp.float32)[: len(x)]
    return y if scale is None else y * scale
