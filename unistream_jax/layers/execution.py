"""How a network is computed: its precision, rematerialisation and attention kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

Remat = Literal["auto", "none", "matmuls", "attention", "full"]
AttentionKernel = Literal["auto", "xla", "blocks", "triton", "cudnn", "splash"]

# Names of a layer's intermediate values.
PROJECTED, ATTENDED, GATED, GATHERED = "projected", "attended", "gated", "gathered"
_KEPT = {"matmuls": (PROJECTED, ATTENDED, GATED), "attention": (PROJECTED, ATTENDED), "full": ()}
_SMALL_MODEL = 4096  # Layers x width.


@dataclass(frozen=True)
class Execution:
    """The remat policy and the attention kernel, neither of which changes a result.

    `remat` says what a layer keeps for the backward pass. `none` keeps everything; `matmuls`, every
    linear layer's result; `attention`, those of the attention half; `full`, only the layer's input.
    """

    remat: Remat = "auto"
    attention: AttentionKernel = "auto"

    def remat_for(self, layers: int, width: int) -> Remat:
        if self.remat != "auto":
            return self.remat
        return "none" if layers * width <= _SMALL_MODEL else "full"


def remat_policy(remat: Remat) -> Callable[..., bool]:
    return jax.checkpoint_policies.save_only_these_names(GATHERED, *_KEPT[remat])


def target_platform() -> str:
    """Returns `cpu`, `gpu` or `tpu` for the mesh that is being traced, or else for this machine."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


@functools.cache
def cpu_has(flag: str) -> bool:
    """Returns whether this machine's CPU has a feature, by its name in Linux."""
    return (info := Path("/proc/cpuinfo")).exists() and flag in info.read_text().split()


def cpu_compiler_options() -> dict[str, int]:
    """Returns options for an outermost jit. By default, XLA fills half of an AVX-512 vector."""
    able = jax.default_backend() == "cpu" and cpu_has("avx512f")
    return {"xla_cpu_prefer_vector_width": 512} if able else {}


def native_precision(platform: str) -> Literal["float32", "bfloat16"]:
    return "float32" if platform == "cpu" else "bfloat16"


def compute_dtype(precision: str = "auto") -> jnp.dtype:
    return jnp.dtype(native_precision(jax.default_backend()) if precision == "auto" else precision)


def cast_for_inference(params: PyTree, dtype: DTypeLike) -> PyTree:
    """Casts matrices to the compute type, and all other parameters to fp32."""
    return jax.tree.map(lambda x: x.astype(dtype if x.ndim > 1 else jnp.float32), params)


def on_device(params: PyTree) -> PyTree:
    """Moves one array at a time, so that the host never holds all of those that load lazily."""
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x)).block_until_ready(), params)
