"""The Uni-Stream network."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.data.rows import ACOUSTIC_DIM, SEMANTIC_DIM
from unistream_jax.data.sequence import Kind
from unistream_jax.layers.attention import KVCache, packed_visibility
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.norm import RMSNorm
from unistream_jax.layers.transformer import Transformer
from unistream_jax.models.unistream.config import UniStreamConfig
from unistream_jax.models.unistream.diffusion_head import DiffusionHead

# Set from the data before the first stage and never trained.
LATENT_STATISTICS = ("latent_scale", "latent_bias")


class Connector(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch width"]:
        x = RMSNorm(1e-6, name="norm")(Linear(self.width, bias=True, name="fc1")(x))
        return Linear(self.width, bias=True, name="fc2")(x)


class UniStream(nn.Module):
    """Use it bound, as in `UniStream(config).with_params(params).embed(...)`."""

    config: UniStreamConfig
    dtype: Any = jnp.float32

    def setup(self) -> None:
        config = self.config
        width = config.backbone.width
        table = (nn.initializers.normal(2 * width**-0.5), (config.vocabulary, width))
        self.embedding = self.param("embedding", *table)
        self.text_head = self.embedding if config.tied_text_head else self.param("lm_head", *table)
        self.latent_scale = self.param("latent_scale", nn.initializers.ones, ())
        self.latent_bias = self.param("latent_bias", nn.initializers.zeros, ())
        self.acoustic_connector = Connector(width)
        self.semantic_connector = Connector(width)
        self.backbone = Transformer(config.backbone)
        self.diffusion_head = DiffusionHead(config.head)

    @nn.nowrap
    def with_params(self, params: PyTree) -> "UniStream":
        return self.bind({"params": jax.tree.map(jnp.asarray, params)})

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        def touch_everything(model: UniStream) -> None:
            zeros = jnp.zeros((1, 1), jnp.int32)
            acoustic, semantic = jnp.zeros((1, 1, ACOUSTIC_DIM)), jnp.zeros((1, 1, SEMANTIC_DIM))
            x = model.embed(zeros, zeros, acoustic, semantic)
            hidden = model.backbone(x, packed_visibility(zeros, zeros, zeros, 1))
            model.diffusion_head(acoustic, hidden, zeros)

        return self.init(key, method=touch_everything)["params"]

    def scale_latents(self, latents: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """From the speech tokenizer's scale to the one that this model reads and generates."""
        return (latents + self.latent_bias) * self.latent_scale

    def unscale_latents(self, scaled: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return scaled / self.latent_scale - self.latent_bias

    def embed_tokens(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.embedding[tokens].astype(self.dtype)

    def embed(
        self,
        tokens: Int[Array, "*batch"],
        kinds: Int[Array, "*batch"],
        acoustic: Float[Array, "*batch acoustic"],
        semantic: Float[Array, "*batch semantic"],
    ) -> Float[Array, "*batch width"]:
        """A frame replaces its token's embedding. `acoustic` is on the speech tokenizer's scale."""
        sound = self.acoustic_connector(self.scale_latents(acoustic).astype(self.dtype))
        meaning = self.semantic_connector(semantic.astype(self.dtype))
        frames = sound + jnp.where(kinds[..., None] == Kind.SPEECH, meaning, 0)
        return jnp.where(kinds[..., None] == Kind.TOKEN, self.embed_tokens(tokens), frames)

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
        return _logits(hidden, self.text_head)

    def stop_logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch 2"]:
        """The text head's rows for (continue, end)."""
        markers = self.config.markers
        return _logits(hidden, self.text_head[jnp.array([markers.frame, markers.speech_end])])


def cast_for_inference(params: PyTree, dtype: DTypeLike) -> PyTree:
    """Matrices in the compute type, for a model that no longer trains. Scalars stay exact."""
    return jax.tree.map(lambda x: x.astype(dtype, copy=False) if x.ndim > 1 else x, params)


def _logits(
    hidden: Float[Array, "*batch width"], table: Float[Array, "rows width"]
) -> Float[Array, "*batch rows"]:
    table = table.astype(hidden.dtype)
    return jnp.einsum("...w,vw->...v", hidden, table, preferred_element_type=jnp.float32)
