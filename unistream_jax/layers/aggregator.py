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
    """The sizes of a speaker aggregator.

    Attributes:
        transformer: The transformer over the queries and the frames.
        queries: The number of learned queries.
        features: The size of the speaker vector.
        pool: The number of frames that are averaged into each of the transformer's inputs.
    """

    transformer: TransformerConfig = TransformerConfig(4, 256, 4, 4, 1024)
    queries: int = 8
    features: int = 128
    pool: int = 1

    def __post_init__(self) -> None:
        require_positive(self, "queries", "features", "pool")


class Aggregator(nn.Module):
    """Pools frames into a speaker vector. Queries and frames attend freely, without positions."""

    config: AggregatorConfig

    @nn.compact
    def __call__(
        self, frames: Float[Array, "batch frames width"], mask: Bool[Array, "batch frames"]
    ) -> Float[Array, "batch features"]:
        config, (batch, length) = self.config, mask.shape
        padding = (0, 0), (0, -length % config.pool), (0, 0)
        sums, counts = (
            jnp.pad(x, padding).reshape(batch, -1, config.pool, x.shape[-1]).sum(axis=2)
            for x in (jnp.where(mask[..., None], frames, 0), mask[..., None])
        )
        width = config.transformer.width
        x = Linear(width, bias=True, name="stem")(sums / jnp.maximum(counts, 1).astype(sums.dtype))
        queries = parameter(self, "queries", nn.initializers.normal(0.1), (config.queries, width))
        x = jnp.concatenate([jnp.tile(queries.astype(x.dtype), (batch, 1, 1)), x], axis=1)
        valid = jnp.pad(counts[..., 0] > 0, ((0, 0), (config.queries, 0)), constant_values=True)
        attention = AttentionMask(valid[:, None], jnp.zeros(valid.shape, jnp.int32), None, None)
        x = Transformer(config.transformer, name="transformer")(x, attention)[:, : config.queries]
        vector = Linear(config.features, bias=True, name="head")(x.reshape(batch, -1))
        return nn.leaky_relu(vector.astype(jnp.float32), 0.1)
