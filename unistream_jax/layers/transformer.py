"""The decoder stack of Qwen2 and Llama."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from unistream_jax.errors import UserError
from unistream_jax.layers.attention import AttentionMask, KVCache, Rotation, attend, reserve
from unistream_jax.layers.dense import Linear, SwiGLU, projections
from unistream_jax.layers.execution import (
    ATTENDED,
    PROJECTED,
    AttentionKernel,
    Execution,
    remat_policy,
)
from unistream_jax.layers.norm import RMSNorm
from unistream_jax.layers.sharding import shard_rows
from unistream_jax.schema import require_positive


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's RoPE scaling, which lowers the low frequencies for a longer context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __call__(self, frequencies: Float[Array, " half"]) -> Float[Array, " half"]:
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        limits = jnp.array([self.low_freq_factor, self.high_freq_factor])
        return frequencies * jnp.interp(turns, limits, jnp.array([1 / self.factor, 1]))


@dataclass(frozen=True)
class TransformerConfig:
    """The sizes of a Qwen2 or Llama decoder stack.

    Attributes:
        layers: The number of decoder blocks.
        width: The model dimension. `head_dim` is `width / heads`.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, for grouped-query attention.
        hidden: The inner dimension of the SwiGLU MLP, which is also called `mlp_dim`.
        rope_base: The base of the rotary position embedding (RoPE's theta).
        norm_eps: The epsilon of every RMSNorm.
        rope_scaling: Llama 3's scaling of the RoPE frequencies, if any.
        qkv_bias: Whether the query, key and value projections have a bias, as Qwen2's do.
        unroll: Whether to unroll the layer scan. A few small layers run faster that way, and
            many compile more slowly.
    """

    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    rope_base: float = 1e6
    norm_eps: float = 1e-6
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = True
    unroll: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "kv_heads", "hidden", "rope_base")
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise UserError("width must be a multiple of 2 x heads, and heads one of kv_heads")

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def mlp_dim(self) -> int:
        return self.hidden

    def rope_frequencies(self) -> Float[Array, " half"]:
        frequencies = self.rope_base ** (-jnp.arange(0, self.head_dim, 2) / self.head_dim)
        return self.rope_scaling(frequencies) if self.rope_scaling else frequencies


def empty_cache(
    config: TransformerConfig, prefix: Int[Array, " batch"], slots: int, dtype: DTypeLike
) -> KVCache:
    """Returns a KV cache. `slots` must cover the prefix, the window and the widest input."""
    shape = (config.layers, len(prefix), config.kv_heads, slots, config.head_dim)
    stored = jnp.full((len(prefix), slots), -1)
    keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
    return KVCache(keys, values, stored, jnp.zeros_like(prefix), prefix)


def _join(batches: Sequence[Float[Array, "_rows _length width"]]) -> Float[Array, "_ _ width"]:
    """Joins batches of different shapes into one array, in which each device keeps its own rows."""
    groups = math.gcd(*map(len, batches))
    return jnp.concatenate([x.reshape(groups, -1, x.shape[-1]) for x in batches], axis=1)


def _split(joined: Float[Array, "_ _ width"], masks: Sequence[AttentionMask]) -> list[Array]:
    shapes = [mask.positions.shape for mask in masks]
    parts = jax.lax.split(joined, [math.prod(shape) // len(joined) for shape in shapes], axis=1)
    return [part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


class _Geometry(NamedTuple):
    """What all layers share about one batch."""

    mask: AttentionMask
    rotation: Rotation
    capped_rotation: Rotation | None
    slots: Int[Array, "batch length"] | None


class DecoderBlock(nn.Module):
    config: TransformerConfig
    kernel: AttentionKernel

    @nn.compact
    def __call__(
        self,
        carry: tuple[Array, KVCache | None],
        layer: Int[Array, ""] | int,
        batches: Sequence[_Geometry],
    ) -> tuple[tuple[Array, KVCache | None], None]:
        config = self.config
        x, cache = carry
        x = shard_rows(x)
        normed = RMSNorm(config.norm_eps, name="input_layernorm")(x)

        def by_head(projected: Array) -> list[Float[Array, "batch heads length head_dim"]]:
            parts = _split(checkpoint_name(projected, PROJECTED), [b.mask for b in batches])
            return [p.reshape(*p.shape[:2], -1, config.head_dim).swapaxes(1, 2) for p in parts]

        kv_dim, results = config.kv_heads * config.head_dim, []
        sizes = {"q_proj": config.width, "k_proj": kv_dim, "v_proj": kv_dim}
        projected = projections(self, normed, sizes, "qkv_proj", config.qkv_bias)
        for batch, queries, keys, values in zip(batches, *map(by_head, projected), strict=True):
            keys = batch.rotation(keys)
            if cache is not None:
                where = (layer, jnp.arange(len(x))[:, None], slice(None), batch.slots)
                cache = cache._replace(
                    keys=cache.keys.at[where].set(keys.swapaxes(1, 2), mode="drop"),
                    values=cache.values.at[where].set(values.swapaxes(1, 2), mode="drop"),
                )
                keys, values = cache.keys[layer], cache.values[layer]
            capped = batch.capped_rotation(queries) if batch.capped_rotation else None
            kernel = self.kernel if cache is None else "xla"
            heads = attend(batch.rotation(queries), capped, keys, values, batch.mask, kernel)
            results.append(heads.swapaxes(1, 2).reshape(len(heads), -1, config.width))
        attended = checkpoint_name(_join(results), ATTENDED)
        x += checkpoint_name(Linear(config.width, zero=True, name="o_proj")(attended), PROJECTED)
        normed = RMSNorm(config.norm_eps, name="post_attention_layernorm")(x)
        x += SwiGLU(config.mlp_dim, zero=True, name="mlp")(normed)
        if not self.is_initializing():
            # It is kept only where that collection is mutable, and replaces an earlier call's.
            self.sow("states", "output", x, init_fn=tuple, reduce_fn=lambda _, new: (new,))
        return (x, cache), None


class Transformer(nn.Module):
    """A decoder stack. Its layers are scanned, or for inference are separate as `layer_<n>`."""

    config: TransformerConfig
    execution: Execution = Execution()

    def setup(self) -> None:
        config = self.config
        block: Any = DecoderBlock
        if (remat := self.execution.remat_for(config.layers, config.width)) != "none":
            block = nn.remat(block, prevent_cse=config.unroll, policy=remat_policy(remat))
        self.layers = nn.scan(
            block,
            variable_axes={"params": 0, "states": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=config.layers if config.unroll else 1,
            check_constancy_invariants=False,
        )(config, self.execution.attention)
        self.layer = (
            [DecoderBlock(config, "xla") for _ in range(config.layers)]
            if self.has_variable("params", "layer_0")
            else []
        )
        self.norm = RMSNorm(config.norm_eps)

    def _run(
        self, x: Array, masks: Sequence[AttentionMask], cache: KVCache | None, slots: Array | None
    ) -> tuple[Array, Any]:
        def geometry(mask: AttentionMask) -> _Geometry:
            frequencies, capped = self.config.rope_frequencies(), mask.capped_positions
            capped_rotation = None if capped is None else Rotation.at(capped, frequencies)
            return _Geometry(mask, Rotation.at(mask.positions, frequencies), capped_rotation, slots)

        batches = tuple(map(geometry, masks))
        for number, layer in enumerate(self.layer):
            (x, cache), _ = layer((x, cache), number, batches)
        if not self.layer:
            (x, cache), _ = self.layers((x, cache), jnp.arange(self.config.layers), batches)
        return self.norm(x), cache

    def __call__(
        self, x: Float[Array, "batch length width"], mask: AttentionMask
    ) -> Float[Array, "batch length width"]:
        return self._run(x, [mask], None, None)[0]

    def together(
        self,
        batches: Sequence[Float[Array, "_batch _length width"]],
        masks: Sequence[AttentionMask],
    ) -> list[Float[Array, "_batch _length width"]]:
        """Runs several batches in one pass, so each weight is gathered and reduced only once."""
        return _split(self._run(_join(batches), masks, None, None)[0], masks)

    def layer_outputs(
        self, masks: Sequence[AttentionMask]
    ) -> list[list[Float[Array, "_batch _length width"]]]:
        """Returns each layer's output for each batch of the latest call, before the final norm.

        The model must have been bound with `record=True`.
        """
        layers = self.layer or [self.layers]
        found: list[Any] = [layer.get_variable("states", "output") for layer in layers]
        if found[0] is None:
            raise ValueError("layer_outputs needs a call of a model that is bound with record=True")
        outputs = [output for (output,) in found] if self.layer else found[0][0]
        return [list(each) for each in zip(*(_split(x, masks) for x in outputs), strict=True)]

    def extend(
        self,
        x: Float[Array, "batch length width"],
        counts: Int[Array, " batch"],
        cache: KVCache,
        window: int,
    ) -> tuple[Float[Array, "batch length width"], KVCache]:
        """Appends each row's first `counts` inputs to its cached sequence."""
        cache, slots, mask = reserve(cache, counts, x.shape[1], window)
        return self._run(x, [mask], cache, slots)
