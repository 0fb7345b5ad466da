"""The Qwen2 decoder stack."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from unistream_jax.errors import UserError
from unistream_jax.layers.attention import KVCache, Rotation, Visibility, attend, reserve
from unistream_jax.layers.dense import Linear, SwiGLU
from unistream_jax.layers.norm import RMSNorm
from unistream_jax.schema import require_positive


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    rope_base: float = 1e6
    norm_eps: float = 1e-6
    remat: bool = True  # Recompute each layer in the backward pass instead of storing it.
    unroll: bool = False  # Faster for a few small layers; compiles slower for many.

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "kv_heads", "hidden", "rope_base")
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise UserError("width must be a multiple of 2 x heads, and heads one of kv_heads")

    @property
    def depth(self) -> int:
        return self.width // self.heads


def empty_cache(
    config: TransformerConfig, prefix: Int[Array, " batch"], slots: int, dtype: DTypeLike
) -> KVCache:
    """`slots` must cover the longest prefix, the window and the widest single input."""
    shape = (config.layers, len(prefix), config.kv_heads, slots, config.depth)
    stored = jnp.full((len(prefix), slots), -1)
    keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
    return KVCache(keys, values, stored, jnp.zeros_like(prefix), prefix)


def _shard_rows(x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
    """Keeps activations split by row, so that FSDP gathers the weights and not the batch."""
    if "fsdp" not in jax.sharding.get_abstract_mesh().auto_axes:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(("data", "fsdp")))


class _Shared(NamedTuple):
    """What all layers have in common."""

    view: Visibility
    rotation: Rotation
    capped_rotation: Rotation | None
    slots: Int[Array, "batch length"] | None


class DecoderBlock(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, carry: tuple[Array, KVCache | None], layer: Int[Array, ""], shared: _Shared
    ) -> tuple[tuple[Array, KVCache | None], None]:
        config = self.config
        x, cache = carry
        x = _shard_rows(x)
        normed = RMSNorm(config.norm_eps, name="input_layernorm")(x)

        def project(name: str, heads: int) -> Float[Array, "batch heads length depth"]:
            projected = Linear(heads * config.depth, bias=True, name=name)(normed)
            return projected.reshape(*x.shape[:2], heads, config.depth).swapaxes(1, 2)

        queries = project("q_proj", config.heads)
        keys = shared.rotation(project("k_proj", config.kv_heads))
        values = project("v_proj", config.kv_heads)
        if cache is not None:
            where = (layer, jnp.arange(len(x))[:, None], slice(None), shared.slots)
            cache = cache._replace(
                keys=cache.keys.at[where].set(keys.swapaxes(1, 2), mode="drop"),
                values=cache.values.at[where].set(values.swapaxes(1, 2), mode="drop"),
            )
            keys, values = cache.keys[layer], cache.values[layer]
        capped = shared.capped_rotation(queries) if shared.capped_rotation else None
        attended = attend(shared.rotation(queries), capped, keys, values, shared.view)
        attended = attended.swapaxes(1, 2).reshape(x.shape)
        x += Linear(config.width, zero=True, name="o_proj")(attended)
        normed = RMSNorm(config.norm_eps, name="post_attention_layernorm")(x)
        return (x + SwiGLU(config.hidden, zero=True, name="mlp")(normed), cache), None


class Transformer(nn.Module):
    """Parameters of the layers are stacked along a leading axis."""

    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        block: Any = DecoderBlock
        if config.remat:
            block = nn.remat(block, prevent_cse=config.unroll)
        self.layers = nn.scan(
            block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=config.layers if config.unroll else 1,
            check_constancy_invariants=False,
        )(config)
        self.norm = RMSNorm(config.norm_eps)

    def _run(
        self, x: Array, view: Visibility, cache: KVCache | None, slots: Array | None
    ) -> tuple[Array, Any]:
        def rotation(positions: Array) -> Rotation:
            return Rotation.at(positions, self.config.depth, self.config.rope_base)

        capped = None if view.capped_positions is None else rotation(view.capped_positions)
        shared = _Shared(view, rotation(view.positions), capped, slots)
        (x, cache), _ = self.layers((x, cache), jnp.arange(self.config.layers), shared)
        return self.norm(x), cache

    def __call__(
        self, x: Float[Array, "batch length width"], view: Visibility
    ) -> Float[Array, "batch length width"]:
        return self._run(x, view, None, None)[0]

    def extend(
        self,
        x: Float[Array, "batch length width"],
        counts: Int[Array, " batch"],
        cache: KVCache,
        window: int,
    ) -> tuple[Float[Array, "batch length width"], KVCache]:
        """Appends each row's first `counts` inputs to its cached sequence."""
        cache, slots, view = reserve(cache, counts, x.shape[1], window)
        return self._run(x, view, cache, slots)
