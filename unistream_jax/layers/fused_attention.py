"""Causal attention within the sequences of packed rows, by a kernel that stores no scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from unistream_jax.errors import UserError
from unistream_jax.layers.block_attention import Heads, Segments, block_attend
from unistream_jax.layers.execution import ATTENDED, AttentionKernel
from unistream_jax.layers.row_sharding import ROW_AXES, on_training_mesh


def choose_kernel(wanted: AttentionKernel, queries: Heads, windowed: bool) -> AttentionKernel:
    """`auto` is the device's fused kernel wherever that gives the same result, or else `xla`."""
    kernel = _native_kernel() if wanted == "auto" else wanted
    _, _, length, depth = queries.shape
    needs = {
        "rows no longer than the layout's window": not windowed,
        "a row length that is a multiple of 128": length % 128 == 0,
        "a head size of 64 or 128": kernel == "blocks" or depth in (64, 128),
        "bfloat16": kernel != "cudnn" or queries.dtype == jnp.bfloat16,
    }
    unmet = [need for need, met in needs.items() if not met]
    if unmet and wanted not in ("auto", "xla"):
        raise UserError(f"attention={wanted} needs {unmet[0]}; use auto or xla")
    return "xla" if unmet else kernel


def _native_kernel() -> AttentionKernel:
    device = jax.local_devices()[0]
    if device.platform in ("cpu", "tpu"):
        return "blocks" if device.platform == "cpu" else "splash"
    is_cuda = "cuda" in device.client.platform_version
    return "cudnn" if is_cuda and float(device.compute_capability) >= 8 else "xla"


def fused_attend(
    kernel: AttentionKernel, queries: Heads, keys: Heads, values: Heads, segments: Segments
) -> Heads:
    """The compiler cannot split these kernels, so each device runs one on its rows and heads."""
    attend = {"blocks": block_attend, "cudnn": cudnn_attend, "splash": splash_attend}[kernel]
    mesh = jax.sharding.get_abstract_mesh()
    if on_training_mesh():
        heads = PartitionSpec(ROW_AXES, None if keys.shape[1] % mesh.shape["tensor"] else "tensor")
        in_specs = (heads, heads, heads, PartitionSpec(ROW_AXES))
        attend = jax.shard_map(attend, in_specs=in_specs, out_specs=heads, check_vma=False)
    return attend(queries, keys, values, segments)


def cudnn_attend(queries: Heads, keys: Heads, values: Heads, segments: Segments) -> Heads:
    same = segments[:, None, :, None] == segments[:, None, None, :]
    by_position = (x.swapaxes(1, 2) for x in (queries, keys, values))
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    return attend(*by_position, mask=same, is_causal=True).swapaxes(1, 2)


def splash_attend(queries: Heads, keys: Heads, values: Heads, segments: Segments) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    _, heads, length, depth = queries.shape
    block = max(size for size in (128, 256, 384, 512) if length % size == 0)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute"
    sizes: dict[str, Any] = {f"block_{name}": block for name in names}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=True),
        residual_checkpoint_name=ATTENDED,
    )
    return jax.vmap(kernel)(
        queries * depth**-0.5, keys, values, splash.SegmentIds(segments, segments)
    )
