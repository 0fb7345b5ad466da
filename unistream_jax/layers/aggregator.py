"""Learned queries that gather one speaker vector from a clip's frames."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.layers.attention import AttentionMask
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.network import parameter
from unistream_jax.layers.transformer import Transformer, TransformerConfig
from unistream_jax.schema import require_positive


@dataclass(frozen=True)
class AggregatorConfig:
    """The defaults are CycleCodec's."""

    transformer: TransformerConfig = TransformerConfig(4, 256, 4, 4, 1024)
    queries: int = 8
    features: int = 128
    pool: int = 1  # Frames are averaged in groups of this many first.

    def __post_init__(self) -> None:
        require_positive(self, "queries", "features", "pool")


class Aggregator(nn.Module):
    """Queries and frames all see each other, and have no positions."""

    config: AggregatorConfig

    @nn.compact
    def __call__(
        self, frames: Float[Array, "batch frames width"], present: Bool[Array, "batch frames"]
    ) -> Float[Array, "batch features"]:
        config, (batch, length) = self.config, present.shape
        padding = (0, 0), (0, -length % config.pool), (0, 0)
        sums, counts = (
            jnp.pad(x, padding).reshape(batch, -1, config.pool, x.shape[-1]).sum(axis=2)
            for x in (jnp.where(present[..., None], frames, 0), present[..., None])
        )
        width = config.transformer.width
        x = Linear(width, bias=True, name="stem")(sums / jnp.maximum(counts, 1).astype(sums.dtype))
        queries = parameter(self, "queries", nn.initializers.normal(0.1), (config.queries, width))
        x = jnp.concatenate([jnp.tile(queries.astype(x.dtype), (batch, 1, 1)), x], axis=1)
        seen = jnp.pad(counts[..., 0] > 0, ((0, 0), (config.queries, 0)), constant_values=True)
        view = AttentionMask(seen[:, None], jnp.zeros(seen.shape, jnp.int32), None, None)
        gathered = Transformer(config.transformer, name="transformer")(x, view)[:, : config.queries]
        vector = Linear(config.features, bias=True, name="head")(gathered.reshape(batch, -1))
        return nn.leaky_relu(vector.astype(jnp.float32), 0.1)
