"""Puts a model's weights on the device, in the form in which single frames run fastest.

Layers are taken apart, since a loop would copy each one out of its stack. Projections that share
their input become one. Each matrix is stored by output row.
"""

import typing
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from unistream_jax.errors import UserError
from unistream_jax.layers.execution import cast_for_inference, compute_dtype, on_device
from unistream_jax.layers.quantization import quantized

Precision = Literal["auto", "float32", "bfloat16", "int8"]
SMALLEST_NARROWED = 256  # A matrix with a shorter side stays fp32: it is cheap, and sensitive.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LARGE = 1 << 20  # NumPy is slow to transpose more values, and XLA to compile for fewer.


def activation_dtype(precision: Precision) -> np.dtype:
    """Always fp32 on a CPU, where XLA would widen a whole cache or table to touch one row."""
    if precision not in typing.get_args(Precision):
        raise UserError(f"the precision must be one of {', '.join(typing.get_args(Precision))}")
    return compute_dtype("float32" if precision == "float32" else "auto")


def inference_params(params: PyTree, precision: Precision) -> PyTree:
    """One matrix at a time, so that the host never holds the model."""
    if not isinstance(params, dict):
        dtype = activation_dtype(precision if params.size > _LARGE else "float32")
        return on_device(cast_for_inference(params, dtype))
    if "kernel" in params:
        return _linear([params], precision)
    rest, ready = dict(params), {}
    if (stack := rest.pop("layers", None)) is not None:
        for n in range(jax.tree.leaves(stack)[0].shape[0]):
            ready[f"layer_{n}"] = inference_params(
                jax.tree.map(lambda x, n=n: x[n], stack), precision
            )
    for name, parts in _FUSED.items():
        if parts[0] in rest:
            ready[name] = _linear([rest.pop(part) for part in parts], precision)
    return ready | {name: inference_params(part, precision) for name, part in rest.items()}


def inference_table(table: Float[Array, "rows width"], precision: Precision) -> PyTree:
    """A table that is on the device, as a matrix. It is copied only to be narrowed."""
    kind = _kind(table.shape, precision)
    if kind == table.dtype:
        return {"rows": table}
    return jax.jit(_narrowed, static_argnums=1)(table, kind)


def _kind(shape: Sequence[int], precision: Precision) -> np.dtype:
    return compute_dtype(precision if min(shape) >= SMALLEST_NARROWED else "float32")


def _linear(parts: Sequence[PyTree], precision: Precision) -> PyTree:
    kernels = [np.asarray(part["kernel"]) for part in parts]
    arrange = _compiled if kernels[0].size > _LARGE else _by_row
    arranged = jax.device_put(arrange(kernels, _kind(kernels[0].shape, precision)))
    if "bias" in parts[0]:
        arranged["bias"] = on_device(np.concatenate([np.asarray(p["bias"], "f4") for p in parts]))
    return jax.block_until_ready(arranged)


def _by_row(kernels: Sequence[Any], kind: np.dtype) -> PyTree:
    rows = kernels[0].__array_namespace__().concatenate([kernel.T for kernel in kernels])
    return _narrowed(rows, kind)


def _narrowed(rows: Float[Any, "outputs inputs"], kind: np.dtype) -> PyTree:
    if kind != np.int8:
        return {"rows": rows.astype(kind)}
    return dict(zip(("rows", "scale"), quantized(rows.astype(np.float32)), strict=True))


_compiled = jax.jit(_by_row, static_argnums=1)
