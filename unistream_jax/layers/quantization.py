"""Matrices as a model that only runs keeps them: by output row, and perhaps in 8 bits."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, Num

_INT8_MAX = 127
_FEW_ROWS, _LARGE = 64, 1 << 19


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
    """In fp32."""
    on_cpu = jax.default_backend() == "cpu"
    if scale is not None and on_cpu:
        # The CPU's kernels need integers on both sides. Two digits give `x` 15 bits.
        step = jnp.abs(x := x.astype(jnp.float32)).max(axis=1, keepdims=True) / _INT8_MAX + 1e-30
        high = jnp.round(x / step)
        digits = jnp.concatenate([high, jnp.round((x / step - high) * 254)]).astype(jnp.int8)
        sums = _cpu_product(digits, rows, jnp.int32)
        return (sums[: len(x)] + sums[len(x) :] / 254) * step * scale
    if on_cpu:
        return _cpu_product(x.astype(rows.dtype), rows, jnp.float32)
    kind = rows.dtype if scale is None else jnp.bfloat16
    operands = x.astype(kind), rows.astype(kind)
    y = jnp.einsum("bi,oi->bo", *operands, preferred_element_type=jnp.float32)
    return y if scale is None else y * scale


def _cpu_product(
    x: Num[Array, "batch inputs"], rows: Num[Array, "outputs inputs"], sums: DTypeLike
) -> Num[Array, "batch outputs"]:
    if len(x) == 1 and x.dtype != jnp.float32:  # Narrow types have no fast kernel for one row.
        return _cpu_product(jnp.pad(x, [(0, 1), (0, 0)]), rows, sums)[:1]
    if not (1 < len(x) <= _FEW_ROWS and rows.size >= _LARGE):
        return jnp.einsum("bi,oi->bo", x, rows, preferred_element_type=sums)
    # XLA repacks the right operand at every call, so the matrix goes on the left, and stays there.
    turned = jnp.einsum("oi,bi->ob", rows, x, preferred_element_type=sums)
    return jax.lax.optimization_barrier(turned).T
