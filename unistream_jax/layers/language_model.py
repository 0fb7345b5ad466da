"""A text model: the token table, the transformer and the text head."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.layers.attention import KVCache, packed_visibility
from unistream_jax.layers.execution import Execution
from unistream_jax.layers.network import Network
from unistream_jax.layers.sharding import Table
from unistream_jax.layers.transformer import Transformer, TransformerConfig
from unistream_jax.registry import register_part

TABLES = ("embedding", "lm_head")


@register_part("language_model")
@dataclass(frozen=True)
class LanguageModelConfig:
    """A decoder-only text model.

    Attributes:
        backbone: The transformer's sizes.
        vocabulary: The number of rows in the token embedding table.
        tied_text_head: Whether the output layer shares the embedding table.
    """

    backbone: TransformerConfig
    _: KW_ONLY
    vocabulary: int = 151_936
    tied_text_head: bool = True

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return LanguageModel(self).init_params(key)

    def fits_tokenizer(self, size: int) -> bool:
        """Tells whether a text tokenizer of this size fits. The table may have spare rows."""
        return size <= self.vocabulary


class LanguageModel(Network):
    """A text model. Use it bound, as in `LanguageModel(config).with_params(params)(tokens)`."""

    config: LanguageModelConfig
    dtype: Any = jnp.float32
    execution: Execution = Execution()

    def setup(self) -> None:
        config = self.config
        width = config.backbone.width
        table = (nn.initializers.normal(2 * width**-0.5), (config.vocabulary, width))
        self.tokens = Table(self.param("embedding", *table), self.dtype)
        tied = config.tied_text_head
        self.text_head = self.tokens if tied else Table(self.param("lm_head", *table), self.dtype)
        self.backbone = Transformer(config.backbone, self.execution)

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return self.clone(execution=Execution()).init(key, method="touch_everything")["params"]

    def touch_everything(self) -> None:
        self(jnp.zeros((1, 1), jnp.int32))

    def __call__(
        self, tokens: Int[Array, "batch length"]
    ) -> Float[Array, "batch length vocabulary"]:
        """Returns the next-token logits of plain text."""
        zeros, length = jnp.zeros_like(tokens), tokens.shape[1]
        mask = packed_visibility(zeros + jnp.arange(length), zeros, zeros, length)
        return self.text_logits(self.backbone(self.embed_tokens(tokens), mask))

    def embed_tokens(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.tokens[tokens]

    def prefill(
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
        return self.text_head.logits(hidden)
