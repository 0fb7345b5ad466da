"""Grouped-query attention over a pinned prefix and a sliding window, with or without a cache."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from unistream_jax.layers.execution import AttentionKernel
from unistream_jax.layers.flash_attention import Packing
from unistream_jax.layers.fused_attention import choose_kernel, fused_attend

_RADIANS = 2 * math.pi / 2**32


class AttentionMask(NamedTuple):
    """The keys that each query attends to, and its positions for RoPE.

    A query sees its sequence's prefix (the task token and the voice prompt) and its last `window`
    positions. Towards the prefix its position stops growing once the window is full, so that an
    endless stream never meets a distance that training did not.
    """

    mask: Bool[Array, "batch queries keys"]
    positions: Int[Array, "batch queries"]
    # Both are None where no query can be past its window.
    capped_positions: Int[Array, "batch queries"] | None
    prefix_keys: Bool[Array, "batch keys"] | None
    packing: Packing | None = None  # The same as key ranges, for the fused kernels.


def _attention_mask(
    queries: Int[Array, "batch queries"],
    keys: Int[Array, "batch keys"],
    prefix: Int[Array, "batch queries_or_1"],
    prefix_keys: Bool[Array, "batch keys"],
    present: Bool[Array, "batch queries_or_1 keys"],
    window: int,
) -> AttentionMask:
    distance = queries[:, :, None] - keys[:, None, :]
    visible = present & (distance >= 0) & (prefix_keys[:, None, :] | (distance < window))
    return AttentionMask(visible, queries, jnp.minimum(queries, prefix + window), prefix_keys)


def packed_visibility(
    positions: Int[Array, "batch length"],
    segments: Int[Array, "batch length"],
    prefix: Int[Array, "batch length"],
    window: int,
) -> AttentionMask:
    """Returns the attention mask of packed rows, whose sequences `segments` tells apart."""
    same = segments[:, :, None] == segments[:, None, :]
    mask = _attention_mask(positions, positions, prefix, positions < prefix, same, window)
    packing = Packing(positions, segments, prefix, window)
    if not packing.windowed:
        mask = mask._replace(capped_positions=None, prefix_keys=None)
    return mask._replace(packing=packing)


class KVCache(NamedTuple):
    """A bounded KV cache. The prefix keeps the first slots, and the rest are a ring buffer."""

    keys: Float[Array, "layers batch kv_heads slots head_dim"]
    values: Float[Array, "layers batch kv_heads slots head_dim"]
    stored: Int[Array, "batch slots"]  # The position in each slot, or -1.
    length: Int[Array, " batch"]
    prefix: Int[Array, " batch"]


def reserve(
    cache: KVCache, counts: Int[Array, " batch"], width: int, window: int
) -> tuple[KVCache, Int[Array, "batch width"], AttentionMask]:
    """Gives slots to each row's first `counts` of `width` inputs; the others get none."""
    size = cache.stored.shape[1]
    prefix = cache.prefix[:, None]
    positions = cache.length[:, None] + jnp.arange(width)
    ring = jnp.where(positions < prefix, positions, prefix + (positions - prefix) % (size - prefix))
    slots = jnp.where(jnp.arange(width) < counts[:, None], ring, size)
    stored = cache.stored.at[jnp.arange(len(slots))[:, None], slots].set(positions, mode="drop")
    mask = _attention_mask(positions, stored, prefix, stored < prefix, stored[:, None] >= 0, window)
    return cache._replace(stored=stored, length=cache.length + counts), slots, mask


class Rotation(NamedTuple):
    """Rotary position embedding, pairing each half of a head with the other."""

    cos: Float[Array, "batch 1 length half"]
    sin: Float[Array, "batch 1 length half"]

    @classmethod
    def at(
        cls, positions: Int[Array, "batch length"], frequencies: Float[Array, " half"]
    ) -> "Rotation":
        # In 2^-32 turns, which wrap exactly. Floats would blur distances after hours of a stream.
        steps = jnp.round(frequencies / _RADIANS).astype(jnp.uint32)
        angles = (positions.astype(jnp.uint32)[:, None, :, None] * steps).view(jnp.int32) * _RADIANS
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(
        self, x: Float[Array, "batch heads length head_dim"]
    ) -> Float[Array, "batch heads length head_dim"]:
        a, b = jnp.split(x, 2, axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def attend(
    queries: Float[Array, "batch heads queries head_dim"],
    prefix_queries: Float[Array, "batch heads queries head_dim"] | None,
    keys: Float[Array, "batch kv_heads keys head_dim"],
    values: Float[Array, "batch kv_heads keys head_dim"],
    mask: AttentionMask,
    kernel: AttentionKernel = "xla",
) -> Float[Array, "batch heads queries head_dim"]:
    """Computes attention. `prefix_queries` are the queries rotated to `mask.capped_positions`."""
    if mask.packing and (kernel := choose_kernel(kernel, queries, mask.packing.windowed)) != "xla":
        rotated = [queries] if prefix_queries is None else [queries, prefix_queries]
        return fused_attend(kernel, rotated, keys, values, mask.packing)
    batch, _, length, head_dim = queries.shape

    def score(q: Array) -> Array:
        grouped = (q * head_dim**-0.5).reshape(batch, keys.shape[1], -1, head_dim)
        return jnp.einsum("bhqd,bhkd->bhqk", grouped, keys, preferred_element_type=jnp.float32)

    scores = score(queries)
    if prefix_queries is not None and mask.prefix_keys is not None:
        scores = jnp.where(mask.prefix_keys[:, None, None], score(prefix_queries), scores)
    masked = jnp.where(mask.mask[:, None], scores.reshape(batch, -1, length, keys.shape[2]), -1e30)
    weights = jax.nn.softmax(masked).astype(values.dtype).reshape(scores.shape)
    return jnp.einsum("bhqk,bhkd->bhqd", weights, values).reshape(queries.shape)
