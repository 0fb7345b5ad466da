"""A text model: the token table, the transformer and the text head."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.layers.attention import KVCache, packed_visibility
from unistream_jax.layers.execution import Execution
from unistream_jax.layers.row_sharding import shard_rows
from unistream_jax.layers.transformer import Transformer, TransformerConfig
from unistream_jax.models.network import Network

TABLES = ("embedding", "lm_head")


@dataclass(frozen=True)
class LanguageModelConfig:
    backbone: TransformerConfig
    _: KW_ONLY
    vocabulary: int = 151_936
    tied_text_head: bool = True

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return LanguageModel(self).init_params(key)


class LanguageModel(Network):
    """Use it bound, as in `LanguageModel(config).with_params(params).text_logits(...)`."""

    config: LanguageModelConfig
    dtype: Any = jnp.float32
    execution: Execution = Execution()

    def setup(self) -> None:
        config = self.config
        width = config.backbone.width
        table = (nn.initializers.normal(2 * width**-0.5), (config.vocabulary, width))
        self.embedding = self.param("embedding", *table)
        self.text_head = self.embedding if config.tied_text_head else self.param("lm_head", *table)
        self.backbone = Transformer(config.backbone, self.execution)

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return self.clone(execution=Execution()).init(key, method="touch_everything")["params"]

    def touch_everything(self) -> None:
        self(jnp.zeros((1, 1), jnp.int32))

    def __call__(
        self, tokens: Int[Array, "batch length"]
    ) -> Float[Array, "batch length vocabulary"]:
        """The next-token logits of plain text."""
        zeros, length = jnp.zeros_like(tokens), tokens.shape[1]
        view = packed_visibility(zeros + jnp.arange(length), zeros, zeros, length)
        return self.text_logits(self.backbone(self.embed_tokens(tokens), view))

    def embed_tokens(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return shard_rows(self.embedding[tokens].astype(self.dtype))

    def read(
        self,
        inputs: Float[Array, "batch length width"],
        counts: Int[Array, " batch"],
        cache: KVCache,
        window: int,
    ) -> tuple[Float[Array, "batch width"], KVCache]:
        """Appends each row's first `counts` inputs, and returns the state at the last of them."""
        hidden, cache = self.backbone.extend(inputs, counts, cache, window)
        return hidden[jnp.arange(len(hidden)), counts - 1], cache

    def text_logits(
        self, hidden: Float[Array, "*batch width"]
    ) -> Float[Array, "*batch vocabulary"]:
        return table_logits(hidden, self.text_head)


def table_logits(
    hidden: Float[Array, "*batch width"], table: Float[Array, "rows width"]
) -> Float[Array, "*batch rows"]:
    hidden, table = shard_rows(hidden), table.astype(hidden.dtype)
    logits = jnp.einsum("...w,vw->...v", hidden, table, preferred_element_type=jnp.float32)
    return shard_rows(logits, split_features=True)
