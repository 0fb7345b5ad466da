"""Chooses and calls a kernel for attention in packed rows, which stores no scores."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from unistream_jax.errors import UserError
from unistream_jax.layers.execution import ATTENDED, AttentionKernel, target_platform
from unistream_jax.layers.flash_attention import Heads, Packing, block_attend
from unistream_jax.layers.sharding import ROW_AXES, on_training_mesh

_KERNELS: dict[str, tuple[AttentionKernel, ...]] = {
    "cpu": ("blocks",),
    "gpu": ("triton", "cudnn"),
    "tpu": ("splash",),
}
_SHORT_ROW = 384  # Below this, a CPU skips too few blocks to pay for two key ranges.


def native_kernels(platform: str) -> tuple[AttentionKernel, ...]:
    """Returns a platform's fused kernels, best first. A GPU must be NVIDIA's, from Ampere on."""
    if platform == jax.default_backend() == "gpu":
        device = jax.local_devices()[0]
        if "cuda" not in device.client.platform_version or float(device.compute_capability) < 8:
            return ()
    return _KERNELS.get(platform, ())


def unmet_needs(kernel: AttentionKernel, queries: Heads, windowed: bool) -> list[str]:
    _, _, length, head_dim = queries.shape
    needs = {
        "rows no longer than the layout's window": kernel != "cudnn" or not windowed,
        "a row length that is a multiple of 128": length % 128 == 0,
        "a head_dim of 64 or 128": kernel == "blocks" or head_dim in (64, 128),
        "bfloat16": kernel not in _KERNELS["gpu"] or queries.dtype == jnp.bfloat16,
        "a JAX release before 0.12": kernel != "triton"
        or importlib.util.find_spec("jax.experimental.pallas.triton"),
        "a CUDA extra": kernel != "cudnn" or importlib.util.find_spec("jax_plugins"),
    }
    return [need for need, met in needs.items() if not met]


def choose_kernel(wanted: AttentionKernel, queries: Heads, windowed: bool) -> AttentionKernel:
    """`auto` is the device's best fused kernel that gives the same result, or else `xla`."""
    if wanted == "auto":
        kernels = native_kernels(target_platform())
        if "blocks" in kernels and windowed and queries.shape[2] < _SHORT_ROW:
            return "xla"
        return next((each for each in kernels if not unmet_needs(each, queries, windowed)), "xla")
    if wanted != "xla" and (unmet := unmet_needs(wanted, queries, windowed)):
        raise UserError(f"attention={wanted} needs {unmet[0]}; use auto or xla")
    return wanted


def fused_attend(
    kernel: AttentionKernel, queries: Sequence[Heads], keys: Heads, values: Heads, packing: Packing
) -> Heads:
    """Runs a fused kernel. `queries` are rotated for each of the packing's key ranges.

    The compiler cannot split these kernels, so each device runs one on its rows and heads.
    """
    attend: Any = {"blocks": block_attend, "cudnn": _cudnn, "splash": _splash}.get(kernel)
    if kernel == "triton":
        from unistream_jax.layers.triton_attention import triton_attend as attend  # Slow to import.
    mesh = jax.sharding.get_abstract_mesh()
    if on_training_mesh():
        heads = PartitionSpec(ROW_AXES, None if keys.shape[1] % mesh.shape["tensor"] else "tensor")
        in_specs = (heads, heads, heads, PartitionSpec(ROW_AXES))
        attend = jax.shard_map(attend, in_specs=in_specs, out_specs=heads, check_vma=False)
    return attend(queries, keys, values, packing)


def _cudnn(queries: Sequence[Heads], keys: Heads, values: Heads, packing: Packing) -> Heads:
    """JAX's public call knows no packing, so this one needs a dense mask."""
    same = packing.segments[:, None, :, None] == packing.segments[:, None, None, :]
    q, k, v = (x.swapaxes(1, 2) for x in (queries[0], keys, values))
    result = jax.nn.dot_product_attention(
        q, k, v, mask=same, is_causal=True, implementation="cudnn"
    )
    return result.swapaxes(1, 2)


def _splash(queries: Sequence[Heads], keys: Heads, values: Heads, packing: Packing) -> Heads:
    """Splash masks are static, so with a window the keys come twice: as window and as prefix.

    Each copy fills its own half of a head that is twice as wide, to meet its own queries.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    _, heads, length, head_dim = queries[0].shape
    mask: Any = splash.CausalMask((length, length))
    segments = key_segments = packing.segments
    if packing.windowed:
        local = splash.LocalMask(mask.shape, (packing.window - 1, 0), 0)
        mask = splash.NumpyMask(np.concatenate([local[:, :], mask[:, :]], axis=1))
        in_prefix, zeros = packing.positions < packing.prefix, jnp.zeros_like(keys)
        key_segments = jnp.hstack([jnp.where(x, -1, segments) for x in (in_prefix, ~in_prefix)])
        keys, values = jnp.block([[keys, zeros], [zeros, keys]]), jnp.tile(values, (2, 1))
    block = max(size for size in (128, 256, 384, 512) if length % size == 0)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute"
    sizes: dict[str, Any] = {f"block_{name}": block for name in names}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=True),
        residual_checkpoint_name=ATTENDED,
    )
    scaled = jnp.concatenate(queries, axis=-1) * head_dim**-0.5
    return jax.vmap(kernel)(scaled, keys, values, splash.SegmentIds(segments, key_segments))
