"""Puts a Uni-Stream's weights on the device, in the form in which single frames run fastest.

Layers are taken apart, since a loop would copy each one out of its stack. Projections that share
their input become one. Each matrix is stored by output row.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from unistream_jax.layers.precision import cast_for_inference
from unistream_jax.layers.served import quantized

Precision = Literal["auto", "float32", "bfloat16", "int8"]
SMALLEST_NARROWED = 256  # A matrix with a shorter side stays fp32: it is cheap, and sensitive.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LARGE = 1 << 20  # NumPy is slow to transpose more values, and XLA to compile for fewer.


def served(params: PyTree, dtype: DTypeLike, int8: bool = False) -> PyTree:
    """One matrix at a time, so that the host never holds the model."""
    if not isinstance(params, dict):
        return on_device(cast_for_inference(params, dtype if params.size > _LARGE else np.float32))
    if "kernel" in params:
        return _linear([params], dtype, int8)
    rest, ready = dict(params), {}
    if (stack := rest.pop("layers", None)) is not None:
        for n in range(jax.tree.leaves(stack)[0].shape[0]):
            ready[f"layer_{n}"] = served(jax.tree.map(lambda x, n=n: x[n], stack), dtype, int8)
    for name, parts in _FUSED.items():
        if parts[0] in rest:
            ready[name] = _linear([rest.pop(part) for part in parts], dtype, int8)
    return ready | {name: served(part, dtype, int8) for name, part in rest.items()}


def on_device(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x)).block_until_ready(), params)


def _linear(parts: Sequence[PyTree], dtype: DTypeLike, int8: bool) -> PyTree:
    kernels = [np.asarray(part["kernel"]) for part in parts]
    kind = (
        np.dtype("int8" if int8 else dtype) if min(kernels[0].shape) >= SMALLEST_NARROWED else "f4"
    )
    arrange = _compiled if kernels[0].size > _LARGE else _by_row
    arranged = jax.block_until_ready(jax.device_put(arrange(kernels, np.dtype(kind))))
    if "bias" in parts[0]:
        arranged["bias"] = on_device(np.concatenate([np.asarray(p["bias"], "f4") for p in parts]))
    return arranged


def _by_row(kernels: Sequence[Any], kind: np.dtype) -> PyTree:
    rows = kernels[0].__array_namespace__().concatenate([kernel.T for kernel in kernels])
    if kind != np.int8:
        return {"rows": rows.astype(kind)}
    return dict(zip(("rows", "scale"), quantized(rows.astype(np.float32)), strict=True))


_compiled = jax.jit(_by_row, static_argnums=1)
