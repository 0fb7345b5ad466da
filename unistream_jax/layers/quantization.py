"""Inference weights, optionally quantized to int8."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Num

_INT8_MAX = 127
_FEW_ROWS, _LARGE = 64, 1 << 19


class InferenceKernel(NamedTuple):
    """A dense layer's matrix for inference. It is stored by output row, which is the fastest."""

    rows: Num[Any, "outputs inputs"]
    scale: Float[Any, " outputs"] | None = None  # Only int8 rows have one.

    @classmethod
    def of(cls, rows: Float[Any, "outputs inputs"], dtype: DTypeLike) -> Self:
        """Casts a NumPy or JAX matrix, or quantizes it with a scale for each row."""
        if dtype != jnp.int8:
            return cls(rows.astype(dtype))
        scale = abs(rows := rows.astype("float32")).max(axis=1) / _INT8_MAX + 1e-30
        return cls((rows / scale[:, None]).round().astype("int8"), scale)

    def project(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        """Returns `x` times the matrix, in fp32."""
        rows, scale = self
        if jax.default_backend() != "cpu":
            dtype = rows.dtype if scale is None else jnp.bfloat16
            operands = x.astype(dtype), rows.astype(dtype)
            y = jnp.einsum("bi,oi->bo", *operands, preferred_element_type=jnp.float32)
            return y if scale is None else y * scale
        if scale is None:
            return _cpu_product(x.astype(rows.dtype), rows, jnp.float32)
        # The CPU's kernels need integers on both sides. Two digits give `x` 15 bits.
        step = jnp.abs(x := x.astype(jnp.float32)).max(axis=1, keepdims=True) / _INT8_MAX + 1e-30
        high = jnp.round(x / step)
        digits = jnp.concatenate([high, jnp.round((x / step - high) * 254)]).astype(jnp.int8)
        sums = _cpu_product(digits, rows, jnp.int32)
        return (sums[: len(x)] + sums[len(x) :] / 254) * step * scale


def _cpu_product(
    x: Num[Array, "batch inputs"], rows: Num[Array, "outputs inputs"], sums: DTypeLike
) -> Num[Array, "batch outputs"]:
    if len(x) == 1 and x.dtype != jnp.float32:  # bf16 and int8 have no fast kernel for one row.
        return _cpu_product(jnp.pad(x, [(0, 1), (0, 0)]), rows, sums)[:1]
    if not (1 < len(x) <= _FEW_ROWS and rows.size >= _LARGE):
        return jnp.einsum("bi,oi->bo", x, rows, preferred_element_type=sums)
    # XLA repacks the right operand at every call, so the matrix goes on the left, and stays there.
    transposed = jnp.einsum("oi,bi->ob", rows, x, preferred_element_type=sums)
    return jax.lax.optimization_barrier(transposed).T
